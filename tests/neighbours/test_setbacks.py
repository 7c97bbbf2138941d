"""A loop that keeps failing, or makes no progress, says so in the log and in health()."""

import asyncio

import pytest

from bikesched import TypedEvent
from bikesched._base.retries import error_text
from tests.support.nodes import reaches
from tests.support.waiting import until

PAID = TypedEvent("paid", int)


async def unhealthy_for(node, text):
    async def said():
        health = await node.health()
        return not health.ok and any(text in reason for reason in health.reasons)

    await until(said)


def test_an_error_text_is_never_blank():
    assert list(map(error_text, [MemoryError(), TimeoutError(" "), KeyError(1)])) == [
        "MemoryError",
        "TimeoutError",
        "KeyError: 1",
    ]


@pytest.mark.parametrize(
    ("table", "change", "loop"),
    [("bikesched_inbox", "DELETE", "cannot deliver events"), ("bikesched_jobs", "UPDATE", "cannot store outcomes")],
)
async def test_a_statement_that_keeps_being_refused(node, producer, db, caplog, table, change, loop):
    @node.handler("wait")
    async def wait(job):
        return await job.wait_for_event("paid", PAID, "order")

    await db.execute(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'not today'; END $$;"
        f"CREATE TRIGGER refuse BEFORE {change} ON {table} FOR EACH ROW EXECUTE FUNCTION refuse()"
    )
    handle = await producer.schedule("wait")
    await producer.publish(PAID, "order", 5)
    await unhealthy_for(node, loop)
    await until(lambda: "(failure 2 in a row): the database refused: not today" in caplog.text)
    await db.execute("DROP FUNCTION refuse CASCADE")
    assert await handle.result(30) == 5
    await until(node.health)


@pytest.mark.parametrize(("table", "loop"), [("bikesched_jobs", "dispatch"), ("bikesched_inbox", "matching")])
async def test_a_statement_that_hangs(node, producer, db, monkeypatch, table, loop):
    @node.handler("wait")
    async def wait(job):
        return await job.wait_for_event("paid", PAID, "order")

    monkeypatch.setattr("bikesched._node.stuck.STUCK_AFTER", 0.5)
    await db.execute(
        "CREATE TABLE go (); CREATE FUNCTION hang() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        "WHILE NOT EXISTS (SELECT FROM go) LOOP PERFORM pg_sleep(0.05); END LOOP; RETURN NULL; END $$;"
        f"CREATE TRIGGER hang AFTER UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION hang()"
    )
    handle = await producer.schedule("wait")
    await producer.publish(PAID, "order", 5)
    await unhealthy_for(node, f"{loop} has made no progress")
    await db.execute("INSERT INTO go DEFAULT VALUES")
    assert await handle.result(30) == 5
    await until(node.health)


async def test_steps_that_cannot_be_stored(node, db, monkeypatch):
    go = asyncio.Event()

    @node.handler("work")
    async def work(job):
        return await job.step("wait", go.wait)

    monkeypatch.setattr("bikesched._node.stuck.STUCK_AFTER", 0.5)
    await reaches(handle := await node.schedule(work), "running")
    async with db.transaction():
        await db.execute("LOCK TABLE bikesched_steps IN SHARE MODE")
        go.set()
        await unhealthy_for(node, "steps has made no progress")
    assert await handle.result(30)
    await until(node.health)
