"""In a SQL_ASCII database, PostgreSQL counts bytes as characters and cannot read JSON's \\u escapes."""

import pytest

from bikesched import DatabaseError, FixedRate, JobFailed, PermanentError
from bikesched._store.dsn import parse_dsn
from tests.support.databases import dsn_with


@pytest.fixture(params=["SQL_ASCII"])
async def encoded_dsn(db, dsn, request):
    name = await db.fetchval("SELECT current_database() || '_encoded'")
    await db.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING {request.param} LOCALE 'C'")
    yield dsn_with(dsn, database=name)
    await db.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.mark.parametrize("encoded_dsn", ["LATIN1"], indirect=True)
async def test_a_database_that_cannot_hold_all_text_is_refused(make_node, encoded_dsn):
    with pytest.raises(DatabaseError, match="encoding is LATIN1"):
        await make_node(encoded_dsn).start()


async def test_a_database_with_no_encoding_holds_all_text(make_node, encoded_dsn):
    text = "é😀" * 2500
    async with make_node(encoded_dsn, history=60) as node:

        @node.handler("größe")
        async def fail(job):
            await job.progress(1, 2, "à moitié")
            await job.wait_for_event("attente", "payé", "clé")
            raise PermanentError(await job.step("é", lambda: job.payload))

        handle = await node.schedule(fail, text, idempotency_key="ü", reference="né", metadata={"ç": "ñ"})
        await node.publish("payé", "clé", "ø", idempotency_key="ü")
        with pytest.raises(JobFailed, match="😀"):
            await handle.result(20)
        detail = await node.admin.job(handle.id)
        assert detail.step_results["é"] == f'"{text}'[:4000]
        await node.recurring("tâche").set("größe", FixedRate(3600), "é", metadata={"ç": "ñ"})
        assert [recurrence.id for recurrence in await node.admin.recurring()] == ["tâche"]
        [group] = await node.admin.failures()
        assert await node.admin.delete(name="größe", reference="né", error="é😀", error_group=group.error_group) == 1


@pytest.mark.parametrize("encoded_dsn", ["SQL_ASCII", "UTF8"], indirect=True)
async def test_the_sql_functions_count_characters(make_node, encoded_dsn):
    await make_node(encoded_dsn).migrate()
    connection = await parse_dsn(encoded_dsn).connect()
    try:
        text = "aé\n€😀b"
        cuts = [await connection.fetchval("SELECT bikesched_left($1, $2)", text, count) for count in range(14)]
        assert cuts == [text[:count] for count in range(14)]
        assert await connection.fetchval("SELECT bikesched_schedule($1)", "é" * 200)
        with pytest.raises(Exception, match="1 to 200 characters, not 201"):
            await connection.fetchval("SELECT bikesched_schedule($1)", "é" * 201)
    finally:
        await connection.close()
