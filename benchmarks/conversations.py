"""The workloads on messages. A conversation is a job that takes the messages of its number, one after another."""

import asyncio
import random
import statistics
import time

from benchmarks.results import Sample
from benchmarks.server import settle
from benchmarks.trial import TIMEOUT, Trial, WrongResult, call_each

CONVERSATIONS = 1000
WARM_UP = 5  # messages


async def converse(trial: Trial) -> Sample:
    """Each conversation has a sender, who sends the next message when the handler has the last."""
    system, loop = trial.system, asyncio.get_running_loop()
    count = min(CONVERSATIONS, trial.size)
    turns, heard = trial.size // count, [asyncio.Queue[int]() for _ in range(count)]
    system.probe.on_message = lambda number, turn: loop.call_soon_threadsafe(heard[number].put_nowait, turn)
    await system.work()
    await _open(trial, count)

    async def sender(number: int) -> None:
        for turn in range(turns):
            await system.send(number, turn)
            if await heard[number].get() != turn:
                raise WrongResult("a conversation lost a message, or got one twice")

    began = time.monotonic()
    async with asyncio.timeout(TIMEOUT):
        await asyncio.gather(*map(sender, range(count)))
    return Sample(count * turns / (time.monotonic() - began), count)


async def message_latency(trial: Trial, *, idle: bool) -> Sample:
    """Time from `send` to the handler in another process. With `idle`, each message goes to another conversation."""
    system, pauses, latencies = trial.system, random.Random(0), []
    count = WARM_UP + round(trial.seconds / 0.015)
    async with trial.other_worker() as worker:
        await _open(trial, count if idle else 1)
        for n in range(count):
            await asyncio.sleep(pauses.uniform(0.01, 0.02))
            began = time.monotonic()
            await (system.send(n, 0) if idle else system.send(0, n))
            latencies.append(await asyncio.wait_for(worker.receive(), 30) - began)
    return Sample(statistics.median(latencies[WARM_UP:]) * 1000, count if idle else 1)


async def _open(trial: Trial, count: int) -> None:
    """Start that many conversations, and let each reach its first wait."""
    await call_each(trial.system.schedule, range(count), callers=10)
    await trial.counted(trial.system.waiting_sql, count, every=0.1)
    await settle(trial.database)
