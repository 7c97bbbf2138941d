"""The plain job, varied in one way at a time. Each is scheduled by 64 callers and then worked off."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from benchmarks.process import Send, started
from benchmarks.server import connected
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import PLAIN, Tally, count, rate_of, settled, store, until_counted
from benchmarks.systems.bikesched import Payload, payload
from bikesched import Bikesched, Job, Retry, TypedJob
from tests.support.proxy import Proxy

JOBS = 30_000
SLOWEST = 1 / 3  # of the plain case


class Line(BaseModel):
    sku: str
    price: Decimal
    tags: list[str]


class Order(BaseModel):
    placed_at: datetime
    lines: list[Line]


def order(number: int) -> Order:
    lines = [Line(sku=f"sku-{n}", price=Decimal(n) / 4, tags=["a", "b"]) for n in range(5)]
    return Order(placed_at=datetime.now(UTC), lines=lines)


async def nothing(job: Job[Any]) -> None:
    pass


async def mixed_lengths(job: Job[Payload]) -> None:
    if job.payload.number % 10 == 0:
        await asyncio.sleep(0.1 if job.payload.number % 1000 == 0 else 0.005)


async def fail_once(job: Job[Any]) -> None:
    if job.attempt == 1:
        raise RuntimeError("the first attempt fails")


@dataclass(frozen=True)
class Case:
    title: str
    jobs: int = JOBS
    payload: Callable[[int], object] = payload
    options: Callable[[int], dict[str, Any]] = lambda number: {}
    body: Callable[[Job[Any]], Awaitable[None]] = nothing
    names: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    runs_per_job: int = 1


CASES = [
    Case("Plain: a 100-byte model"),
    Case("10-byte payload", payload=lambda n: f"{n:08}"),
    Case("10 kB payload", 10_000, payload=lambda n: Payload(number=n, text="x" * 10_000)),
    Case("1 MB payload", 300, payload=lambda n: Payload(number=n, text="x" * 1_000_000)),
    Case("Nested model of five lines", payload=order),
    Case("Idempotency key and reference", options=lambda n: {"idempotency_key": f"key-{n}", "reference": n}),
    Case("Unique keys", 10_000, options=lambda n: {"unique_key": n}),
    Case("500 names in 50 queues", names=500),
    Case("Mixed priorities and delays", options=lambda n: {"priority": n * 7 % 10, "delay": n % 3 * 0.1}),
    Case("Handlers of mixed lengths", body=mixed_lengths),
    Case("Half the attempts fail (runs/s)", 15_000, body=fail_once, runs_per_job=2),
    Case("5,000 slots", settings={"slots": 5000}),
    Case("History kept", settings={"history": 3600}),
]


async def measure_case(dsn: str, case: Case, scale: float, worker_dsn: str | None = None) -> tuple[float, float]:
    node, tally, jobs = Bikesched(worker_dsn or dsn, **case.settings), Tally(), max(int(case.jobs * scale), 1)
    kind = type(case.payload(0))
    typed = [TypedJob(f"job-{n}", kind, queue=f"queue-{n % 50}", retry=Retry(delay=0)) for n in range(case.names)]

    async def handler(job: Job[Any]) -> None:
        tally.first_at = tally.first_at or time.monotonic()
        await case.body(job)
        tally.add()

    for job in typed:
        node.handler(job)(handler)
    payloads = [case.payload(n) for n in range(jobs)]
    await node.start(work=False)
    scheduled = await rate_of(
        lambda n: node.schedule(typed[n % case.names], payloads[n], **case.options(n)), range(jobs), 64, 600
    )
    await node.stop()
    await settled(dsn)
    async with node:
        await tally.reaches(jobs)
        ended = await until_counted(dsn, "succeeded", jobs)
    async with connected(dsn) as database:
        await database.execute("TRUNCATE bikesched_jobs, bikesched_idempotency_keys, bikesched_history")
    return scheduled, jobs * case.runs_per_job / (ended - tally.first_at)


async def inputs(dsn: str, scale: float) -> list[Figure]:
    logging.basicConfig(filename=os.devnull)  # failed attempts are logged as ever, but not shown
    rates = {case.title: await measure_case(dsn, case, scale) for case in CASES}
    rates["Plain asyncio, not uvloop"] = await asyncio.to_thread(asyncio.run, measure_case(dsn, CASES[0], scale))
    with Proxy(dsn) as proxy:
        proxy.latency = 0.002
        rates["2 ms to the database"] = await measure_case(dsn, CASES[0], scale, proxy.dsn)
    plain = rates[CASES[0].title]
    return [
        Figure(f"{title}: {what}", rate, "/s", at_least=None if pair is plain else usual * SLOWEST)
        for title, pair in rates.items()
        for what, rate, usual in zip(("schedule", "work off"), pair, plain, strict=True)
    ]


async def _work(send: Send, dsn: str) -> None:
    node = Bikesched(dsn)
    node.handler(PLAIN)(nothing)
    await node.start()
    send("ready")


async def nodes(dsn: str, scale: float) -> list[Figure]:
    """All on this machine's cores, so this shows what contention costs, and not what more machines would gain."""
    figures, jobs = [], int(60_000 * scale)
    async with Bikesched(dsn, work=False) as producer:
        for fleet in (1, 2, 4, 8):
            await producer.queue("default").pause()
            await store(producer, PLAIN, jobs)
            await settled(dsn)
            done = await count(dsn, "succeeded")
            with ExitStack() as stack:
                for process in [stack.enter_context(started(_work, dsn)) for _ in range(fleet)]:
                    await process.receive()
                began = time.monotonic()
                await producer.queue("default").resume()
                ended = await until_counted(dsn, "succeeded", done + jobs, every=0.1)
            least = figures[0].value * SLOWEST if figures else None
            figures.append(Figure(f"Work off, on {fleet} node(s)", jobs / (ended - began), "/s", at_least=least))
    return figures


MEASUREMENTS = [inputs, nodes]
