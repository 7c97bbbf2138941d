"""Steps that commit together with their record."""

import asyncio

import pytest

from bikesched import Retry, current_step
from tests.steps.helpers import PATIENCE, declare, error_of, result_of, start
from tests.support.waiting import until


@pytest.fixture
async def entries(db):
    """Makes a ledger, and gives a function that reads it."""
    await db.execute("CREATE TABLE ledger (entry integer PRIMARY KEY)")
    return lambda: db.fetchval("SELECT ARRAY(SELECT entry FROM ledger ORDER BY 1)")


async def book(connection, entry):
    return await connection.fetchval("INSERT INTO ledger VALUES ($1) RETURNING entry", entry)


async def test_only_the_attempt_that_is_recorded_has_an_effect(node, entries):
    async def flaky(connection):
        entry = await book(connection, current_step().attempt)
        if entry < 3:
            raise OSError
        return entry

    async def handler(job):
        entry = await job.transaction("book", flaky)
        await job.sleep("replay", 0.02)
        return entry

    assert await result_of(node, handler) == 3
    assert await entries() == [3]


async def test_a_result_that_cannot_be_stored_rolls_back(node, entries):
    async def unstorable(connection):
        await book(connection, 1)
        return object()

    async def handler(job):
        await job.transaction("book", unstorable)

    assert "step 'book'" in (await error_of(await start(node, handler))).message
    assert await entries() == []


async def test_a_commit_whose_answer_is_lost_counts_once(make_node, proxy, entries):
    async def book_and_lose_the_answer(connection):
        proxy.drop_next_answer(b"COMMIT")
        return await book(connection, 1)

    async def handler(job):
        return await job.transaction("book", book_and_lose_the_answer, retry=Retry(attempts=1))

    node = make_node(proxy.dsn)
    await node.start()
    assert await result_of(node, handler) == 1
    assert (await entries(), proxy.answers_dropped) == ([1], 1)


async def test_a_run_that_has_lost_its_job_commits_nothing(node, db, entries):
    over = asyncio.Event()

    async def book_too_late(connection):
        await book(connection, 1)
        await db.execute("UPDATE bikesched_jobs SET run = run + 1")

    async def handler(job):
        try:
            await job.transaction("book", book_too_late)
        finally:
            over.set()

    await start(node, handler)
    await over.wait()
    assert await entries() == []


async def test_a_hundred_transactions_queue_while_heartbeats_and_outcomes_go_on(make_node, db, entries):
    go, inside = asyncio.Event(), []

    async def slow(connection, entry):
        inside.append(await book(connection, entry))
        await go.wait()

    async def handler(job):
        await job.transaction("book", slow, job.payload, retry=Retry(attempts=1))

    async def bystander(job):
        return await job.step("one", int, 1)

    node = make_node(slots=101, node_timeout=3)
    await node.start()
    handles = await node.schedule_many(declare(node, handler), range(100))
    await until(lambda: inside)
    first_lease = await db.fetchval("SELECT expires_at FROM bikesched_nodes")
    assert await result_of(node, bystander) == 1
    await until(lambda: db.fetchval("SELECT seen_at > $1 FROM bikesched_nodes", first_lease))
    assert len(inside) < 50
    go.set()
    await asyncio.gather(*(handle.result(PATIENCE) for handle in handles))
    assert await entries() == list(range(100))


@pytest.mark.parametrize("silent_in_the_function", [True, False])
async def test_a_silent_connection_is_replaced_and_its_locks_are_freed(
    make_node, proxy, entries, silent_in_the_function
):
    calls = []

    async def book_into_the_void(connection):
        calls.append(await book(connection, 1))
        if len(calls) == 1:
            proxy.freeze(existing_only=True)
        if silent_in_the_function or len(calls) > 1:
            await connection.execute("INSERT INTO ledger VALUES (2)")
        return 2

    async def handler(job):
        return await job.transaction("book", book_into_the_void)

    node = make_node(proxy.dsn, node_timeout=2, poll_interval=0.5)
    await node.start()
    assert await result_of(node, handler) == 2
    assert await entries() == [1, 2]
