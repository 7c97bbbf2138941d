"""One thing in large numbers: waiting jobs, steps, children, callers and recurrences."""

import asyncio
import logging
import os
import resource
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from benchmarks.process import call_in_process
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import PLAIN, Tally, resident_mb, settled, store, transactions_per_second, until_counted
from benchmarks.systems.base import increment
from benchmarks.systems.bikesched import Payload, payload
from benchmarks.trial import call_each
from bikesched import Bikesched, FixedRate, Job, JobFailed, PermanentError, TypedJob

IDLE_SECONDS = 30


async def _store_waits(dsn: str, jobs: int, reference: str | None) -> None:
    """In a process of its own, so that the producer's memory is not counted as the node's."""
    async with Bikesched(dsn, work=False) as producer:
        await store(producer, TypedJob("waits", Payload), jobs, reference=reference)


async def waiting(dsn: str, scale: float) -> list[Figure]:
    node, tally, jobs, on_one_event = Bikesched(dsn), Tally(), int(100_000 * scale), int(10_000 * scale)

    @node.handler("waits")
    async def waits(job: Job[Payload]) -> None:
        await job.wait_for_event("wait", "event", job.reference or job.id)
        tally.add()

    async with node:
        await call_in_process(_store_waits, dsn, on_one_event, "shared")
        await until_counted(dsn, "waiting", on_one_event, every=0.1)
        before = resident_mb()
        await call_in_process(_store_waits, dsn, jobs, None)
        await until_counted(dsn, "waiting", on_one_event + jobs, every=0.5)
        grown = resident_mb() - before
        await settled(dsn)
        began = time.monotonic()
        await node.publish("event", "shared")
        await tally.reaches(on_one_event)
        woken = on_one_event / (await until_counted(dsn, "succeeded", on_one_event) - began)
    return [
        Figure(f"Memory that {jobs:,} waiting jobs add to a node", grown, "MB", at_most=5),
        Figure(f"{on_one_event:,} jobs resumed by one event", woken, "/s"),
    ]


async def long_jobs(dsn: str, scale: float) -> list[Figure]:
    node, figures = Bikesched(dsn), []

    @node.handler("steps")
    async def steps(job: Job[int]) -> None:
        for number in range(job.payload):
            await job.step(f"step-{number}", increment, number)

    async with node:
        for size in (100, 1000, 10_000):
            size, began = int(size * scale) or 1, time.monotonic()
            await (await node.schedule(steps, size)).result()
            figures.append(Figure(f"One job of {size:,} steps: each", (time.monotonic() - began) * 1000 / size, "ms"))
    return figures


async def children(dsn: str, scale: float) -> list[Figure]:
    node = Bikesched(dsn)

    @node.handler("child")
    async def child(job: Job[Payload]) -> int:
        return job.payload.number

    @node.handler("parent")
    async def parent(job: Job[int]) -> bool:
        return await job.map("all", child, map(payload, range(job.payload))) == list(range(job.payload))

    async def seconds(size: int) -> float:
        await settled(dsn)
        began = time.monotonic()
        if not await (await node.schedule(parent, size)).result():
            raise AssertionError("the children's results are wrong")
        return time.monotonic() - began

    few, many = int(10_000 * scale), int(100_000 * scale)
    async with node:
        await seconds(100)
        short, long = await seconds(few), await seconds(many)
    return [
        Figure(f"A map of {few:,} children", short, "s"),
        Figure(f"A map of {many:,} children", long, "s", at_most=12 * short),
        Figure("The node's peak memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, "MB", at_most=500),
    ]


async def failing_maps(dsn: str, scale: float) -> list[Figure]:
    """Every child fails. The parent gives up at the first failure, or with `return_exceptions` collects them all."""
    logging.basicConfig(filename=os.devnull)  # failures are logged as ever, but not shown
    node, few, many = Bikesched(dsn), int(3_000 * scale), int(30_000 * scale)

    @node.handler("child")
    async def child(job: Job[int]) -> None:
        raise PermanentError("every child fails")

    @node.handler("gives-up")
    async def gives_up(job: Job[int]) -> None:
        await job.map("all", child, range(job.payload))

    @node.handler("collects")
    async def collects(job: Job[int]) -> None:
        await job.map("all", child, range(job.payload), return_exceptions=True)

    async def seconds(parent: TypedJob[int, None], size: int) -> float:
        await settled(dsn)
        began = time.monotonic()
        with suppress(JobFailed):
            await (await node.schedule(parent, size)).result()
        return time.monotonic() - began

    figures = []
    async with node:
        for parent, does in ((gives_up, "has stopped"), (collects, "has all errors")):
            short, long = await seconds(parent, few), await seconds(parent, many)
            figures += [
                Figure(f"A map of {few:,} failing children {does} after", short, "s"),
                Figure(f"One of {many:,}", long, "s", at_most=12 * short),
            ]
    return figures


async def results(dsn: str, scale: float) -> list[Figure]:
    worker, jobs = Bikesched(dsn), int(10_000 * scale)
    worker.handler(PLAIN)(Tally().handler)
    async with Bikesched(dsn, work=False) as caller:
        handles = await caller.schedule_many(PLAIN, map(payload, range(jobs)))
        all_results = asyncio.gather(*(handle.result() for handle in handles))
        await asyncio.sleep(1)
        async with worker:
            began = time.monotonic()
            await all_results
            together = jobs / (time.monotonic() - began)
            began = time.monotonic()
            for number in range(300):
                await (await caller.schedule(PLAIN, payload(number))).result()
            alone = (time.monotonic() - began) * 1000 / 300
    return [
        Figure(f"{jobs:,} callers in `result()`, served", together, "/s"),
        Figure("`schedule` and `result`, one at a time", alone, "ms"),
    ]


async def recurrences(dsn: str, scale: float) -> list[Figure]:
    node, tally, dormant, due = Bikesched(dsn), Tally(), int(100_000 * scale), int(10_000 * scale)
    node.handler(PLAIN)(tally.handler)
    daily = FixedRate(timedelta(days=1))

    async def set_all(prefix: str, count: int, first_at: datetime) -> float:
        began = time.monotonic()
        await call_each(
            lambda n: node.recurring(f"{prefix}-{n}").set(PLAIN, daily, payload(n), first_at=first_at),
            range(count),
            callers=200,
        )
        return count / (time.monotonic() - began)

    async def idle_cost() -> tuple[float, float]:
        cpu, began = time.process_time(), time.monotonic()
        transactions = await transactions_per_second(dsn, IDLE_SECONDS * min(scale, 1))
        return transactions, (time.process_time() - cpu) / (time.monotonic() - began) * 100

    async with node:
        bare, bare_cpu = await idle_cost()
        set_rate = await set_all("later", dormant, datetime.now(UTC) + timedelta(hours=12))
        await settled(dsn)
        laden, laden_cpu = await idle_cost()
        lead = 2 + 2 * due / set_rate
        due_at = time.monotonic() + lead
        await set_all("soon", due, datetime.now(UTC) + timedelta(seconds=lead))
        await tally.reaches(due)
    return [
        Figure("An idle node's transactions", bare, "/s", at_most=1),
        Figure(f"The same with {dormant:,} recurrences", laden, "/s", at_most=1),
        Figure("An idle node's CPU", bare_cpu, "%"),
        Figure(f"The same with {dormant:,} recurrences", laden_cpu, "%"),
        Figure("`recurring.set`, 200 callers", set_rate, "/s"),
        Figure(f"{due:,} recurrences due together have all started after", tally.last_at - due_at, "s", at_most=5),
    ]


MEASUREMENTS = [waiting, long_jobs, children, failing_maps, results, recurrences]
