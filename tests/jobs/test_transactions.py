"""Scheduling with `connection=`, inside the caller's own transaction."""

import asyncio
import json
from datetime import timedelta

import asyncpg
import pytest

from bikesched import DatabaseError, InvalidArgument, JobNotFound


@pytest.fixture
def echo(node):
    @node.handler("echo")
    async def echo(job):
        return job.payload

    return echo


async def test_the_job_starts_on_commit_even_if_later_ones_have_overtaken_it(node, db, echo):
    async with db.transaction():
        handles = [await node.schedule(echo, 0, connection=db), *await node.schedule_many(echo, [1, 2], connection=db)]
        assert await (await node.schedule(echo, "later")).result(20) == "later"
        with pytest.raises(JobNotFound):
            await handles[0].info()
    assert [await handle.result(20) for handle in handles] == [0, 1, 2]


async def test_after_a_rollback_neither_the_job_nor_its_key_exists(node, db, echo):
    with pytest.raises(ZeroDivisionError):
        async with db.transaction():
            handle = await node.schedule(echo, 1, idempotency_key="k", connection=db)
            raise ZeroDivisionError
    with pytest.raises(JobNotFound):
        await handle.result(20)
    assert (await node.schedule(echo, 2, idempotency_key="k")).created


async def test_a_duplicate_key_leaves_the_transaction_and_its_settings_as_they_were(node, db, echo):
    settings = "SELECT current_setting('lock_timeout'), current_setting('search_path'), current_setting('jit')"
    async with db.transaction():
        await db.execute("SET LOCAL search_path = pg_catalog; SET LOCAL lock_timeout = '7s'")
        before = await db.fetchrow(settings)
        first = await node.schedule(echo, 1, idempotency_key="k")
        second = await node.schedule(echo, 2, idempotency_key="k", connection=db)
        assert (second.id, second.created) == (first.id, False)
        assert await db.fetchrow(settings) == before


@pytest.mark.parametrize("ending", ["commit", "rollback"])
async def test_an_open_transactions_key_holds_up_only_those_who_want_that_key(node, db, echo, ending):
    await (transaction := db.transaction()).start()
    first = await node.schedule(echo, "first", idempotency_key="held", connection=db)
    rivals = [asyncio.create_task(node.schedule(echo, "rival", idempotency_key="held")) for _ in range(5)]
    neighbours = await asyncio.gather(*(node.schedule(echo, n, idempotency_key=n) for n in range(30)))
    assert [await handle.result(20) for handle in neighbours] == list(range(30))
    assert not any(rival.done() for rival in rivals)
    await getattr(transaction, ending)()
    handles = await asyncio.gather(*rivals)
    [winner] = {handle.id for handle in handles}
    assert (winner == first.id) == (ending == "commit")
    assert sum(handle.created for handle in handles) == (ending == "rollback")


async def test_a_key_that_stays_held_raises_after_statement_timeout(make_node, db):
    async with make_node(statement_timeout=2) as node, db.transaction():
        await node.schedule("job", idempotency_key="k", connection=db)
        with pytest.raises(DatabaseError, match="idempotency_key is held"):
            await node.schedule("job", idempotency_key="k")


async def test_a_delay_counts_from_the_call_and_not_from_the_transactions_start(node, db):
    async with db.transaction():
        called = await db.fetchval("SELECT clock_timestamp() FROM pg_sleep(0.05)")
        handle = await node.schedule("job", delay=60, connection=db)
    assert (await handle.info()).run_at >= called + timedelta(seconds=60)


async def test_a_pools_connection_with_its_own_json_codecs_changes_nothing(node, dsn, echo):
    async def add_codecs(connection):
        for name in ("json", "jsonb"):
            await connection.set_type_codec(name, encoder=json.dumps, decoder=json.loads, schema="pg_catalog")

    payload = {"z": "\0", "a": [1]}
    async with asyncpg.create_pool(dsn, min_size=1, init=add_codecs) as pool:
        async with pool.acquire() as connection:
            handle = await node.schedule(echo, payload, metadata={"m": 1}, connection=connection)
        with pytest.raises(InvalidArgument, match="must be an asyncpg connection"):
            await node.schedule(echo, 1, connection=pool)
    assert list((await handle.result(20)).items()) == list(payload.items())
    assert (await handle.info()).metadata == {"m": 1}


async def test_a_connection_to_another_database_is_refused(node, server_dsn):
    connection = await asyncpg.connect(server_dsn)
    try:
        with pytest.raises(InvalidArgument, match="another database"):
            await node.schedule("job", connection=connection)
    finally:
        await connection.close()
