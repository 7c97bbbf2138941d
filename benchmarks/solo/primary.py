"""Where one primary ends: what each kind of job costs it, and how much of its time passes under one lock."""

import asyncio
import os
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import asyncpg

from benchmarks.process import Send, started
from benchmarks.server import connected, settle, slow_down_flushes
from benchmarks.solo.figures import Figure
from benchmarks.solo.kinds import KINDS, Kind, forget_jobs, node_for_all_kinds
from benchmarks.solo.load import work_off_rate

JOBS = 20_000
NODES = 4
WAL = "SELECT pg_current_wal_insert_lsn()"

# The busy backends, and the exclusive locks that are held. NOTIFY's lock is on an object that does not exist.
SAMPLE = """
    WITH busy AS MATERIALIZED (
        SELECT wait_event_type = 'Lock' AND wait_event <> 'object' AS waiting FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend' AND state <> 'idle'
          AND pid <> pg_backend_pid() AND query NOT LIKE 'SELECT count(*)%'
    ), held AS MATERIALIZED (
        SELECT * FROM pg_locks WHERE granted AND mode IN ('ExclusiveLock', 'AccessExclusiveLock')
    )
    SELECT count(*) AS busy, count(*) FILTER (WHERE waiting) AS waiting,
           ARRAY(SELECT objid::bigint FROM held WHERE locktype = 'advisory') AS locks,
           EXISTS (SELECT FROM held WHERE locktype = 'object' AND objid = 0) AS notifying
    FROM busy"""


async def _work(send: Send, dsn: str) -> None:
    await node_for_all_kinds(dsn).start()
    send("ready")


async def database_cost(dsn: str, scale: float) -> list[Figure]:
    """What one job costs the server from schedule to success. It reads /proc, so the server must be on this machine."""
    jobs = int(100_000 * scale)
    await work_off_rate(dsn, 1000)
    async with connected(dsn) as database:
        cpu, wal = await _server_seconds(database), await database.fetchval(WAL)
        await work_off_rate(dsn, jobs)
        await database.execute("VACUUM bikesched_jobs")
        cpu = await _server_seconds(database) - cpu
        wal = await database.fetchval(WAL) - wal
        size = await database.fetchval("SELECT pg_total_relation_size('bikesched_jobs')")
    figures = [
        Figure("Server CPU for a job: bulk insert, claim, finish, vacuum", cpu / jobs * 1e6, "µs"),
        Figure("WAL for a job, with a checkpoint in between", wal / jobs, "bytes"),
        Figure("Disk for a job, the room that vacuum has freed included", size / jobs, "bytes"),
    ]
    for kind in KINDS:
        figures += await _cost_of(kind, dsn, int(JOBS * scale))
    return figures


async def _cost_of(kind: Kind, dsn: str, jobs: int) -> list[Figure]:
    """With one node and 64 callers, and without vacuum."""
    await forget_jobs(dsn)
    async with connected(dsn) as database:
        await settle(database)
        cpu, wal = await _server_seconds(database), await database.fetchval(WAL)
        with started(_work, dsn) as node:
            await node.receive()
            jobs = await kind.run(dsn, jobs)
            cpu, wal = await _server_seconds(database) - cpu, await database.fetchval(WAL) - wal
    return [
        Figure(f"{kind.title}: server CPU", cpu / jobs * 1e6, "µs"),
        Figure(f"{kind.title}: WAL", wal / jobs, "bytes"),
    ]


async def _server_seconds(database: "asyncpg.Connection[asyncpg.Record]") -> float:
    def fields(pid: int) -> list[str]:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()

    await asyncio.sleep(0.2)  # the postmaster is credited with the backends that have just ended
    pids = [row[0] for row in await database.fetch("SELECT pid FROM pg_stat_activity")]
    postmaster = int(fields(database.get_server_pid())[1])
    return sum(int(ticks) for pid in (postmaster, *pids) for ticks in fields(pid)[11:15]) / os.sysconf("SC_CLK_TCK")


@dataclass
class Samples:
    """Sums over all samples: of backends, and of the times that each lock was held."""

    busy: int = 0
    waiting: int = 0
    notifying: int = 0
    held: Counter[int] = field(default_factory=Counter)

    async def collect(self, dsn: str) -> None:
        async with connected(dsn) as database:
            while True:
                [sample] = await database.fetch(SAMPLE)
                self.busy += sample["busy"]
                self.waiting += sample["waiting"]
                self.notifying += sample["notifying"]
                self.held.update(sample["locks"])
                await asyncio.sleep(0.005)

    def percent(self, count: int) -> float:
        return count / self.busy * 100


async def _share_of(kind: Kind, dsn: str, jobs: int) -> list[Figure]:
    await forget_jobs(dsn)
    samples, began = Samples(), time.monotonic()
    sampling = asyncio.create_task(samples.collect(dsn))
    jobs = await kind.run(dsn, jobs)
    rate = jobs / (time.monotonic() - began)
    sampling.cancel()
    with suppress(asyncio.CancelledError):
        await sampling
    most_held = max(samples.held.values(), default=0)
    return [
        Figure(f"{kind.title}: under bikesched's most held lock", samples.percent(most_held), "%", at_most=10),
        Figure(f"{kind.title}: under NOTIFY's lock", samples.percent(samples.notifying), "%", at_most=10),
        Figure(f"{kind.title}: waiting for any lock but NOTIFY's", samples.percent(samples.waiting), "%"),
        Figure(f"{kind.title}: jobs", rate, "/s"),
    ]


async def lock_share(dsn: str, scale: float) -> list[Figure]:
    """Shares of the time that backends are busy, with four nodes. A lock's share is the part that one core must do."""
    with ExitStack() as stack:
        for node in [stack.enter_context(started(_work, dsn)) for _ in range(NODES)]:
            await node.receive()
        return [figure for kind in KINDS for figure in await _share_of(kind, dsn, int(JOBS * scale))]


async def lock_share_slow_disk(dsn: str, scale: float) -> list[Figure]:
    """The same with a flush of 2 ms, through which a transaction keeps its locks."""
    await slow_down_flushes(dsn, 0.002)
    return await lock_share(dsn, scale)


MEASUREMENTS = [database_cost, lock_share, lock_share_slow_disk]
