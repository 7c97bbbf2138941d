"""A node has few connections, shares them fairly, and gives back those that it does not use."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from bikesched import Job, Stream, current_step
from tests.support.databases import dsn_with
from tests.support.nodes import ONCE, node_of
from tests.support.waiting import until

WORDS = Stream("words", str)
BACKENDS = "SELECT array_agg(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
SLEEPING = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"


def add_handlers(node):
    async def talk():
        current_step().emit(WORDS, "hello")

    @node.handler("child", retry=ONCE)
    async def child(job: Job[int]) -> str:
        return "x" * job.payload

    @node.handler("order", retry=ONCE)
    async def order(job: Job[int]) -> int:
        await job.step("talk", talk)
        await job.wait_for_event("paid", "paid", job.payload)
        return len(await job.call("child", "child", 5 * 2**20 if job.payload == 1 else 1))


async def order(node, number):
    handle = await node.schedule("order", number, idempotency_key=str(number))
    await asyncio.gather(node.publish("paid", number), handle.info())
    assert len([item async for item in handle.stream(WORDS)]) == 1
    assert await handle.result(60) >= 1


def sleep(session):
    return session.connection.execute("SELECT pg_sleep(60)")


@asynccontextmanager
async def slow_statements(*pools):
    """Many on each pool. At the end they are abandoned, as by a browser that leaves a page."""
    tasks = [asyncio.create_task(pool.run(sleep)) for pool in pools for _ in range(5)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def test_a_role_with_five_connections_runs_everything(make_node, dsn, db, role, caplog):
    await make_node().migrate()
    await db.execute(f"""
        ALTER ROLE {role} CONNECTION LIMIT 5;
        GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}; GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {role}""")
    add_handlers(node := make_node(dsn_with(dsn, user=role, password="secret"), migrate=False))
    async with node:
        pages = [call() for call in (node.admin.nodes, node.admin.failures, node.admin.attention) * 5]
        await asyncio.gather(*pages, *(order(node, number) for number in range(100)))
        assert len(await db.fetchval(BACKENDS)) == 5
        assert await node.health()
    assert not [record.message for record in caplog.records if record.levelname in ("WARNING", "ERROR")]
    # A refused connection is retried at once and silently, but the server counts it.
    await until(lambda: db.fetchval(f"SELECT ({BACKENDS}) IS NULL"))
    sessions = "SELECT sessions_fatal FROM pg_stat_database WHERE datname = current_database()"
    assert await db.fetchval(sessions) == 0


async def test_slow_reports_and_large_values_leave_room_for_callers_and_jobs(node, db):
    add_handlers(node)
    database = node_of(node).database
    async with slow_statements(database.for_reports, database.for_large_values):
        await until(lambda: db.fetchval(f"SELECT ({SLEEPING}) = 2"))
        await asyncio.gather(*(order(node, number) for number in range(2, 12)))
        assert await db.fetchval(SLEEPING) == 2


async def test_slow_callers_leave_room_for_jobs(node, producer, db):
    add_handlers(node)
    async with slow_statements(node_of(node).database.for_callers):
        await until(lambda: db.fetchval(f"SELECT ({SLEEPING}) = 2"))
        await order(producer, 2)


async def test_a_stuck_engine_leaves_room_for_new_jobs_and_events(node, db):
    async with slow_statements(node_of(node).database.for_engine):
        await until(lambda: db.fetchval(f"SELECT ({SLEEPING}) = 3"))
        await node.schedule("order", 2)
        await node.publish("paid", 2)
        assert await db.fetchval(SLEEPING) == 3
    add_handlers(node)
    await order(node, 3)


async def test_an_abandoned_statement_leaves_no_backend_behind(producer, db):
    pool, seen = node_of(producer).database.for_reports, set()
    for _ in range(3):
        async with slow_statements(pool):
            await until(lambda: db.fetchval(f"SELECT ({SLEEPING}) = 2"))
            seen.update(await db.fetchval(BACKENDS))
        await until(lambda: db.fetchval(f"SELECT ({SLEEPING}) = 0"))
    assert len(seen) == 2


@pytest.mark.parametrize(("work", "kept"), [(True, 3), (False, 1)])
async def test_idle_connections_are_given_back(make_node, db, monkeypatch, work, kept):
    async def pay(job: Job[None]) -> None:
        await job.transaction("pay", lambda connection: connection.execute("SELECT"))

    monkeypatch.setattr("bikesched._store.connections.IDLE_TIMEOUT", 0.5)
    (node := make_node(work=work)).handler("pay")(pay)
    await node.start()
    for _ in range(2):
        handles = await node.schedule_many("pay", [None] * 5)
        if work:
            await asyncio.gather(*(handle.result(30) for handle in handles))
        async with slow_statements(node_of(node).database.for_callers):
            await until(lambda: db.fetchval(f"SELECT cardinality(({BACKENDS})) > {kept}"))
        await until(lambda: db.fetchval(f"SELECT cardinality(({BACKENDS})) = {kept}"))


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_connection_that_idled_in_a_transaction_takes_no_other_with_it(make_node, proxy, noticed):
    await (node := make_node(proxy.dsn, work=False)).start()
    pool = node_of(node).database.for_engine

    async def backend(session):
        return await session.connection.fetchval("SELECT pg_backend_pid() FROM pg_sleep(0.1)")

    async def idle_once(session):
        if not session.resent:
            await session.connection.execute("BEGIN; SET LOCAL idle_in_transaction_session_timeout = 1")
            await until(session.connection.is_closed) if noticed else time.sleep(0.2)
        return await backend(session)

    backends = await asyncio.gather(pool.run(backend), pool.run(backend), pool.run(backend))
    assert await pool.run(idle_once) in backends
