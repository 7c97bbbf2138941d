"""An error that the database raises only for the moment makes no step run twice, and costs no attempt."""

import asyncio

import pytest

from bikesched import Job
from tests.neighbours.locking import holding
from tests.node.test_pooler import pooled  # noqa: F401
from tests.stress.servers import PGBOUNCER
from tests.support.nodes import ONCE
from tests.support.waiting import until

ERRORS = {
    "55P03": "canceling statement due to lock timeout",
    "57014": "canceling statement due to statement timeout",
    "40P01": "deadlock detected",
    "XX000": "cache lookup failed for function 16384",
}


async def charge_once(node, db, go):
    """Schedules a job with one attempt and a step of each kind. Returns its handle and its plain step's calls."""
    await db.execute("CREATE TABLE charges (n integer)")
    calls = []

    async def charge() -> None:
        calls.append(1)
        await go.wait()

    async def book(connection) -> None:
        await connection.execute("INSERT INTO charges VALUES (1)")

    @node.handler("pays", retry=ONCE)
    async def pays(job: Job[None]) -> None:
        await job.step("charge", charge, retry=ONCE)
        await job.transaction("book", book, retry=ONCE)
        await job.publish("tell", "paid", 1)

    handle = await node.schedule("pays")
    await until(lambda: calls)
    return handle, calls


@pytest.mark.parametrize("state", ERRORS)
async def test_every_write_is_tried_again(node, db, state):
    handle, calls = await charge_once(node, db, go := asyncio.Event())
    await db.execute(f"""
        CREATE SEQUENCE writes;
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('writes') % 2 = 1 THEN
                RAISE SQLSTATE '{state}' USING MESSAGE = '{ERRORS[state]}';
            END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER refuse BEFORE INSERT ON bikesched_steps FOR EACH ROW EXECUTE FUNCTION refuse();
        CREATE TRIGGER refuse BEFORE UPDATE OF state ON bikesched_jobs FOR EACH ROW EXECUTE FUNCTION refuse()""")
    go.set()
    await handle.result(20)
    assert await db.fetchval("SELECT last_value FROM writes") >= 8
    assert (len(calls), await db.fetchval("SELECT count(*) FROM charges")) == (1, 1)


@pytest.mark.skipif(PGBOUNCER is None, reason="PgBouncer is not installed")
async def test_the_databases_lock_timeout_behind_a_pooler(pooled, make_node, dsn, db, caplog):  # noqa: F811
    await db.execute(f"ALTER DATABASE {await db.fetchval('SELECT current_database()')} SET lock_timeout = '300ms'")
    async with make_node(pooled) as node:
        handle, calls = await charge_once(node, db, go := asyncio.Event())
        async with holding(dsn, "LOCK TABLE bikesched_steps IN SHARE MODE"):
            go.set()
            await until(lambda: "lock timeout" in caplog.text)
        await handle.result(20)
    assert (len(calls), await db.fetchval("SELECT count(*) FROM charges")) == (1, 1)
