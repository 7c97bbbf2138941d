"""Callers whose transactions overlap stop notifying, and their work is found all the same."""

import asyncio

import pytest

from bikesched._store.dsn import parse_dsn
from tests.neighbours.workers import unsupervised
from tests.support.nodes import reaches
from tests.support.waiting import until


@pytest.fixture
async def connect(dsn):
    connections = []

    async def connect():
        connections.append(await parse_dsn(dsn).connect())
        return connections[-1]

    yield connect
    for connection in connections:
        connection.terminate()


async def begin_silently(connection, other, write):
    """Overlap with another transaction until one that does the write sends no notification, and leave that open."""

    async def is_silent():
        async with other.transaction():
            await other.execute("SELECT bikesched_publish('noise', 'key')")
            await connection.execute("ROLLBACK; BEGIN; SELECT bikesched_publish('noise', 'key'); COMMIT; BEGIN")
        written = await write()
        return [written] if await connection.fetchval("SELECT bikesched_is_silent()") else None

    [written] = await until(is_silent)
    return written


async def is_asked_to_notify(db):
    async with db.transaction():
        return not await db.fetchval("SELECT bikesched_is_silent() FROM bikesched_publish('noise', 'key')")


async def echo(job):
    return job.payload


@pytest.mark.parametrize("face", ["python", "sql", "delayed"])
async def test_a_silent_job_starts_although_it_commits_after_the_node_listens_again(node, db, connect, face):
    node.handler("echo")(echo)
    connection = await connect()

    async def schedule():
        if face == "sql":
            return node.job(await connection.fetchval("SELECT bikesched_schedule('echo', 7)"))
        return await node.schedule("echo", 7, connection=connection, delay=0.01 if face == "delayed" else None)

    handle = await begin_silently(connection, db, schedule)
    await until(lambda: is_asked_to_notify(db))
    await connection.execute("COMMIT")
    connection.terminate()  # nothing depends on the caller after its commit
    assert await handle.result(10) == 7


async def test_a_silent_event_arrives(node, db, connect):
    @node.handler("wait")
    async def wait(job):
        return await job.wait_for_event("paid", "paid", "order")

    await reaches(handle := await node.schedule("wait"), "waiting")
    connection = await connect()
    await begin_silently(connection, db, lambda: node.publish("paid", "order", 7, connection=connection))
    await connection.execute("COMMIT")
    assert await handle.result(10) == 7


async def test_a_node_that_starts_while_a_silent_transaction_is_open_finds_its_job(producer, make_node, db, connect):
    heard = asyncio.Queue()
    listener = await connect()
    await listener.add_listener(
        channel := await db.fetchval("SELECT bikesched_channel()"), lambda *a: heard.put_nowait(a[3])
    )
    async with db.transaction():
        handle = await producer.schedule("echo", 7, connection=db, queue="only-mine")
        (node := make_node()).handler("echo")(echo)
        await node.start()
    assert await handle.result(10) == 7
    await db.execute("SELECT pg_notify($1, 'end')", channel)
    while (message := await heard.get()) != "end":
        assert "only-mine" not in message


async def test_a_frozen_node_stops_asking_callers_to_notify(make_node, spawn, dsn, db, connect):
    frozen = unsupervised(spawn, dsn, node_timeout=1)
    await frozen.wait_for_output("is ready", 60)
    await until(lambda: is_asked_to_notify(db))
    frozen.pause()
    async with make_node(node_timeout=1) as node:
        node.handler("echo")(echo)
        connection = await connect()
        handle = await begin_silently(connection, db, lambda: node.schedule("echo", 7, connection=connection))
        await connection.execute("COMMIT")
        assert await handle.result(10) == 7

        frozen.resume()
        assert await (await node.schedule("block", 0)).result(30) == "done"  # only the other node has this handler


async def test_one_caller_at_a_time_goes_on_notifying(node, db):
    assert all([await is_asked_to_notify(db) for _ in range(50)])
