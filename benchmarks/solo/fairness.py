"""Tenants who share a node under `fair=True`."""

import asyncio
import random
import time

from benchmarks.server import connected
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import Tally, settled, store, work_off_rate
from benchmarks.systems.base import SLOTS, TENANTS
from benchmarks.systems.bikesched import Payload, payload
from benchmarks.trial import BATCH, call_each
from bikesched import Bikesched, Job, TypedJob

FAIR = TypedJob("fair", Payload)
NEWCOMERS = 20
JOB_SECONDS = 0.1, 0.3
# The most jobs that started in one claim, and how many second turns came before the claim of the last first turn.
EARLY_SECOND_TURNS = """
    WITH turn AS (SELECT started_at, row_number() OVER (PARTITION BY group_key ORDER BY started_at) AS number
                  FROM bikesched_jobs)
    SELECT (SELECT max(count) FROM (SELECT count(*) FROM turn GROUP BY started_at) claims), count(*)
    FROM turn WHERE number > 1 AND started_at < (SELECT max(started_at) FROM turn WHERE number = 1)
"""


async def newcomer(dsn: str, scale: float) -> list[Figure]:
    """Ten tenants keep all slots busy. New tenants arrive one by one, through another `Bikesched`."""
    backlog, chance = max(int(1_000_000 * scale), 10_000), random.Random(0)
    node, busy, started = Bikesched(dsn), list[tuple[float, float]](), asyncio.Queue[float]()

    @node.handler(FAIR, fair=True)
    async def work(job: Job[Payload]) -> None:
        began = time.monotonic()
        if job.payload.number < 0:
            started.put_nowait(began)
        await asyncio.sleep(chance.uniform(*JOB_SECONDS))
        busy.append((began, time.monotonic()))

    async with node:  # declares the handler
        pass
    async with Bikesched(dsn, work=False) as producer:
        for tenant in range(TENANTS):
            await store(producer, FAIR, backlog // TENANTS, group=tenant)
        await settled(dsn)
        async with node:
            await asyncio.sleep(1)
            since, arrivals = time.monotonic(), []
            for tenant in range(TENANTS, TENANTS + NEWCOMERS):
                await asyncio.sleep(0.1)
                await producer.schedule(FAIR, payload(-1), group=tenant)
                arrivals.append((time.monotonic(), await started.get()))
            until = time.monotonic()
    waits = [start - min((end for _, end in busy if end > stored), default=start) for stored, start in arrivals]
    used = sum(max(min(end, until) - max(began, since), 0) for began, end in busy)
    title = f"Behind {backlog:,} jobs, the slowest of {NEWCOMERS} new tenants starts after a slot is free by"
    return [
        Figure(title, max(*waits, 0) * 1000, "ms", at_most=50),
        Figure("Slots busy meanwhile", used / (until - since) / SLOTS * 100, "%", at_least=95),
    ]


async def tenants(dsn: str, scale: float) -> list[Figure]:
    jobs, many = int(200_000 * scale), int(100_000 * scale)
    plain = await work_off_rate(dsn, jobs)
    few_rate = await _fair_rate(dsn, TENANTS, jobs // TENANTS)
    many_rate = await _fair_rate(dsn, many, 2)
    async with connected(dsn) as database:
        [(largest_claim, early)] = await database.fetch(EARLY_SECOND_TURNS)
    return [
        Figure("Work off plain jobs", plain, "/s"),
        Figure(f"Fair jobs of {TENANTS} tenants", few_rate / plain * 100, "% of that", at_least=50),
        Figure(f"Fair jobs of {many:,} tenants, two each", many_rate / plain * 100, "% of that", at_least=50),
        Figure("Second turns there before the last first turn", early, "jobs", at_most=largest_claim),
    ]


async def _fair_rate(dsn: str, tenants: int, each: int) -> float:
    """Store the jobs tenant after tenant in an empty table, and time a new node as `work_off_rate` does."""
    node, tally, jobs = Bikesched(dsn), Tally(), tenants * each
    node.handler(FAIR, fair=True)(tally.handler)

    async def store_batch(start: int) -> None:
        numbers = range(start, min(start + BATCH, jobs))
        await node.schedule_many(FAIR, [FAIR.with_options(payload(n), group=n // each) for n in numbers])

    async with connected(dsn) as database:
        await database.execute("TRUNCATE bikesched_jobs")
    async with node:  # declares the handler
        pass
    await node.start(work=False)
    await call_each(store_batch, range(0, jobs, BATCH), callers=2)
    await node.stop()
    await settled(dsn)
    await node.start(work=True)
    await tally.reaches(jobs)
    await node.stop()
    return jobs / (time.monotonic() - tally.first_at)


MEASUREMENTS = [newcomer, tenants]
