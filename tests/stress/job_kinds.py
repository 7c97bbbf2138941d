"""Each kind of job on its own, and what it costs in index reads. A read of a dead row's entry counts too."""

import asyncio
import time
from contextlib import asynccontextmanager

from bikesched import Bikesched, Rate
from bikesched._store.dsn import parse_dsn
from tests.support.databases import dsn_with
from tests.support.waiting import until

GROUPS = 20
ROUND = 2000  # jobs that are scheduled at once
UNREACHED = Rate(100_000, per=1)
END_BACKENDS = """SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
                  WHERE datname = current_database() AND usename = current_user AND application_name ^@ 'bikesched'"""
# PostgreSQL 14 answers from a snapshot of its statistics that may be half a second old. Then this gives no row.
READS = """SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes WHERE schemaname = $1 AND indexrelname ^@ $2
           HAVING coalesce(pg_stat_get_snapshot_timestamp(), $3) >= $3"""


async def _all_of(handles):
    """Waits for the last job first, since watching a job that has not ended writes its row."""
    await handles[-1].result(300)
    await asyncio.gather(*(handle.result(300) for handle in handles))


def _scheduled(name, **options):
    async def run(node, count):
        await _all_of(await node.schedule_many(name, range(count), **options))

    return run


def _in_groups(name):
    async def run(node, count):
        batches = [await node.schedule_many(name, range(count // GROUPS), group=group) for group in range(GROUPS)]
        await _all_of([handle for batch in batches for handle in batch])

    return run


async def _waiting(node, count):
    for first in range(0, count, 100):
        keys = [f"{time.monotonic()} {n}" for n in range(first, min(first + 100, count))]
        handles = await node.schedule_many("waiting", keys)
        await (await node.schedule("plain", priority=-1)).result(300)
        await asyncio.gather(*(node.publish("go", key) for key in keys))
        await _all_of(handles)


async def _unique(node, count):
    async def repeat(key):
        for _ in range(count // GROUPS):
            await (await node.schedule("plain", unique_key=key)).result(300)

    await asyncio.gather(*map(repeat, range(GROUPS)))


async def _children(node, count):
    await _all_of(await node.schedule_many("parent", [count // 2] * 2))


KINDS = {
    "plain": _scheduled("plain"),
    "concurrency": _scheduled("concurrency"),
    "rate": _scheduled("rate"),
    "group_concurrency": _in_groups("group_concurrency"),
    "group_rate": _in_groups("group_rate"),
    "fair": _in_groups("fair"),
    "delayed": _scheduled("plain", delay=0.05),
    "sleeping": _scheduled("sleeping"),
    "waiting": _waiting,
    "unique": _unique,
    "children": _children,
}


def _node(dsn, schema):
    node = Bikesched(dsn, schema=schema, listen_dsn=dsn_with(dsn, application_name="listener"))

    async def nothing(job):
        pass

    async def sleeping(job):
        await job.sleep("nap", 0.02)

    async def waiting(job):
        await job.wait_for_event("go", "go", job.payload, timeout=3600)

    async def parent(job):
        await job.map("all", "plain", range(job.payload), parallelism=20)

    node.handler("plain")(nothing)
    node.handler("fair", fair=True)(nothing)
    for limit, value in {"concurrency": 20, "rate": UNREACHED, "group_concurrency": 1, "group_rate": UNREACHED}.items():
        node.handler(limit, **{limit: value})(nothing)
    for handler in (sleeping, waiting, parent):
        node.handler(handler.__name__)(handler)
    return node


@asynccontextmanager
async def open_snapshot(dsn):
    """A transaction that has both read and written, and so holds back every horizon that PostgreSQL has."""
    connection = await parse_dsn(dsn).connect()
    try:
        await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
        yield
    finally:
        connection.terminate()


async def reads_per_job(dsn, schema, kind, count, after=0):
    """The index entries read for each of `count` jobs, on a node that has first run `after` others."""
    async with _node(dsn, schema) as node:
        for done in range(0, after, ROUND):
            await KINDS[kind](node, min(ROUND, after - done))
        before = await index_reads(dsn, schema)
        await KINDS[kind](node, count)
        return (await index_reads(dsn, schema) - before) / count


async def index_reads(dsn, schema, index=""):
    """A backend may keep its counts to itself until it exits, so this ends the node's, all but the listening one."""
    connection = await parse_dsn(dsn).connect()
    try:
        await connection.execute(END_BACKENDS)
        ended = await connection.fetchval("SELECT clock_timestamp()")
        [row] = await until(lambda: connection.fetch(READS, schema, index, ended))
        return row[0]
    finally:
        await connection.close()
