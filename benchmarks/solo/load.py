"""The plain job, and the ways of loading and timing a node that the measurements share."""

import asyncio
import gc
import resource
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.server import connected, settle
from benchmarks.systems.bikesched import Payload, payload
from benchmarks.trial import call_each
from bikesched import Bikesched, Job, TypedJob

PLAIN = TypedJob("plain", Payload)
TIMEOUT = 240
UPKEEP_CYCLE = 30.0  # seconds in which an idle node does each of its chores, so a shorter count would miss some
COUNT = "SELECT count(*) FROM bikesched_jobs WHERE state = $1"


class Tally:
    """Counts the handlers that have finished in this process, without loading the database with queries."""

    def __init__(self) -> None:
        self.count = 0
        self.first_at = self.last_at = 0.0

    def add(self) -> None:
        self.last_at = time.monotonic()
        self.first_at = self.first_at or self.last_at
        self.count += 1

    async def handler(self, job: Job[Any]) -> None:
        self.add()

    async def reaches(self, count: int) -> None:
        async with asyncio.timeout(TIMEOUT):
            while self.count < count:
                await asyncio.sleep(0.002)


async def count(dsn: str, state: str) -> int:
    async with connected(dsn) as database:
        return int(await database.fetchval(COUNT, state))


async def until_counted(dsn: str, state: str, expected: int, every: float = 0.005) -> float:
    """Wait until the database counts so many jobs in that state. Returns the time that the last query was sent."""
    async with asyncio.timeout(TIMEOUT), connected(dsn) as database:
        while True:
            asked_at = time.monotonic()
            if await database.fetchval(COUNT, state) >= expected:
                return asked_at
            await asyncio.sleep(every)


async def store(node: Bikesched, job: TypedJob[Payload, Any], jobs: int, **options: Any) -> None:
    batches = [range(start, min(start + 5000, jobs)) for start in range(0, jobs, 5000)]
    await call_each(lambda batch: node.schedule_many(job, map(payload, batch), **options), batches, callers=2)


async def settled(dsn: str) -> None:
    async with connected(dsn) as database:
        await settle(database)


async def work_off_rate(dsn: str, jobs: int, prepare: Callable[[Bikesched], object] = lambda node: None) -> float:
    """Store so many more plain jobs, and time a new node from its first handler until all are recorded."""
    node, tally = Bikesched(dsn), Tally()
    node.handler(PLAIN)(tally.handler)
    prepare(node)
    await node.start(work=False)
    await store(node, PLAIN, jobs)
    await node.stop()
    await settled(dsn)
    async with node:
        await tally.reaches(jobs)
    return jobs / (time.monotonic() - tally.first_at)  # stop() has waited for the last outcomes


async def start_latency(dsn: str, prepare: Callable[[Bikesched], object] = lambda node: None) -> list[float]:
    """Milliseconds from `schedule` on one node to the handler on another, idle one."""
    prepare(worker := Bikesched(dsn))
    async with worker:
        return await start_latency_on(worker, dsn)


async def start_latency_on(worker: Bikesched, dsn: str) -> list[float]:
    """The same for a node that is started, and has no handler for plain jobs yet."""
    tally, latencies = Tally(), []
    worker.handler(PLAIN)(tally.handler)
    async with Bikesched(dsn, work=False) as producer:
        for number in range(60):
            await asyncio.sleep(0.01)
            began = time.monotonic()
            await producer.schedule(PLAIN, payload(number))
            await tally.reaches(number + 1)
            latencies.append((tally.last_at - began) * 1000)
    return latencies[10:]


async def rate_of(
    call: Callable[[int], Awaitable[object]], items: Iterable[int], callers: int, seconds: float
) -> float:
    began = time.monotonic()
    return await call_each(call, items, callers=callers, seconds=seconds) / (time.monotonic() - began)


async def median_ms(call: Callable[[], Awaitable[object]], times: int = 3) -> float:
    durations = []
    for _ in range(times):
        began = time.monotonic()
        await call()
        durations.append((time.monotonic() - began) * 1000)
    return statistics.median(durations)


async def transactions_per_second(dsn: str, seconds: float) -> float:
    """This database's transaction rate. It is read from another database, so that the reading is not counted."""
    async with connected(dsn) as database:
        await database.execute("VACUUM ANALYZE")  # or autovacuum's transactions would be counted
    name = urlsplit(dsn).path[1:]
    async with connected(dsn.replace(f"/{name}", "/postgres", 1)) as other:
        query = "SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = $1"
        await asyncio.sleep(11)  # an idle backend reports its statistics up to ten seconds late
        before = await other.fetchval(query, name)
        await asyncio.sleep(seconds)
        return float(await other.fetchval(query, name) - before) / seconds


def resident_mb() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
