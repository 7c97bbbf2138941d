"""What a step in a worker process costs, and what busy worker processes cost other jobs."""

import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.solo.figures import Figure
from benchmarks.solo.load import TIMEOUT, start_latency, start_latency_on
from bikesched import Bikesched, Job

ROUNDS = 5


async def _nothing(number: int) -> int:
    return number


def _nothing_blocking(number: int) -> int:
    return number


def _crunch(marker: str) -> None:
    Path(marker).touch()
    while True:
        sum(range(100_000))


async def process_steps(dsn: str, scale: float) -> list[Figure]:
    """One job does its steps one after another. The three kinds take turns."""
    node, steps = Bikesched(dsn), max(int(500 * scale), 10)

    @node.handler("steps")
    async def ms_for_a_step(job: Job[str]) -> float:
        began = time.monotonic()
        for number in range(steps):
            if job.payload == "loop":
                await job.step(str(number), _nothing, number)
            else:
                await job.step(str(number), _nothing_blocking, number, process=job.payload == "process")
        return (time.monotonic() - began) * 1000 / steps

    async with node:

        async def one_round() -> list[float]:
            kinds = ("loop", "thread", "process")
            return [await (await node.schedule(ms_for_a_step, kind)).result(TIMEOUT) for kind in kinds]

        first, *rounds = [await one_round() for _ in range(1 + ROUNDS)]
    loop, thread, process = map(statistics.median, zip(*rounds, strict=True))
    return [
        Figure("A step on the event loop", loop, "ms"),
        Figure("A thread adds", thread - loop, "ms"),
        Figure("A process adds", process - loop, "ms", at_most=1),
        Figure("Starting that process, once", (first[2] - process) * steps, "ms"),
    ]


async def crunching(dsn: str, scale: float) -> list[Figure]:
    """The node that crunches is the one that starts the other jobs."""
    count = max((os.cpu_count() or 1) - 1, 1)
    idle = await start_latency(dsn)
    node = Bikesched(dsn, processes=count, shutdown_timeout=0)

    @node.handler("crunch")
    async def crunch(job: Job[str]) -> None:
        await job.step("crunch", _crunch, job.payload, process=True)

    with tempfile.TemporaryDirectory() as folder:
        async with node:
            await node.schedule_many(crunch, [f"{folder}/{number}" for number in range(count)])
            async with asyncio.timeout(TIMEOUT):
                while len(os.listdir(folder)) < count:
                    await asyncio.sleep(0.01)
            busy = await start_latency_on(node, dsn)
    return [
        Figure("The median start of a job on an idle node", statistics.median(idle), "ms"),
        Figure(f"While processes crunch on {count} of the cores", statistics.median(busy), "ms"),
        Figure(f"The slowest of those {len(busy)}", max(busy), "ms", at_most=10),
    ]


MEASUREMENTS = [process_steps, crunching]
