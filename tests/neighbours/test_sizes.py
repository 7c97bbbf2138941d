"""Large values are handled a few at a time, and hold up nothing else."""

import asyncio
from uuid import UUID

import pytest

from bikesched import Job
from bikesched._store.batcher import Batcher
from bikesched._store.session import Session
from tests.support.nodes import node_of, reaches
from tests.support.waiting import until

MB = 10**6
SCHEDULE_LARGE = "SELECT bikesched_schedule($1, to_json(repeat('x', $2))) FROM generate_series(1, $3)"


@pytest.fixture
def answers(monkeypatch):
    """The size of each answer from the database."""
    sizes, guard = [], Session.guard

    async def measuring(session, statement):
        rows = await guard(session, statement)
        if isinstance(rows, list):
            sizes.append(sum(len(value) for row in rows for value in row if isinstance(value, str)))
        return rows

    monkeypatch.setattr(Session, "guard", measuring)
    return sizes


async def test_a_large_event_is_stored_and_read_once_for_all_its_waiters(node, db, answers):
    @node.handler("waits")
    async def waits(job: Job[str]) -> int:
        return len(await job.wait_for_event("event", "news", job.payload))

    *early, other = await node.schedule_many("waits", ["large"] * 40 + ["small"])
    for handle in (*early, other):
        await reaches(handle, "waiting")
    await node.publish("news", "large", "x" * MB)
    await node.publish("news", "small", "x")
    assert await other.result(20) == 1
    assert [await handle.result(20) for handle in early] == [MB] * 40
    assert await db.fetchval("SELECT sum(octet_length(result)) FROM bikesched_steps") < 100
    assert await db.fetchval("SELECT count(*) FROM bikesched_event_payloads") == 1
    assert sum(answers) < 4 * MB


async def test_a_small_event_does_not_go_in_the_statement_of_a_large_one(producer, db):
    await asyncio.gather(producer.publish("news", "small"), producer.publish("news", "large", "x" * 9 * MB))
    assert await db.fetchval("SELECT count(DISTINCT serial) FROM bikesched_events") == 2


async def test_a_step_keeps_a_large_event_for_as_long_as_its_job_is_kept(make_node, db):
    async def waits(job: Job[None]) -> int:
        text = await job.wait_for_event("event", "news", "large")
        await job.wait_for_event("later", "news", "go")
        return len(text)

    async with make_node() as node:
        node.handler("waits")(waits)
        await node.publish("news", "large", "x" * MB)
        job_id = (handle := await node.schedule("waits")).id
        await reaches(handle, "waiting")
        assert (await node.admin.job(job_id)).step_results["event"].startswith('"xxx')
        await db.execute("UPDATE bikesched_events SET expires_at = now()")
        for _ in range(2):
            await node_of(node).delete_expired()
        assert await db.fetchval("SELECT count(*) FROM bikesched_events") == 0
    async with make_node() as node:
        node.handler("waits")(waits)
        await node.publish("news", "go")
        assert await node.job(job_id).result(20) == MB
        await db.execute("DELETE FROM bikesched_jobs")
        await node_of(node).delete_expired()
        assert await db.fetchval("SELECT count(*) FROM bikesched_event_payloads") == 0


async def test_a_node_holds_only_so_many_large_payloads_and_runs_small_jobs_meanwhile(node, db, answers):
    go, started = asyncio.Event(), []

    @node.handler("sized")
    async def sized(job: Job[str]) -> None:
        if len(job.payload) > MB:
            started.append(job.id)
            await go.wait()

    await db.execute(SCHEDULE_LARGE, "sized", 5 * MB, 30)
    await until(lambda: len(started) >= 13)
    for size in (0, 40_000, MB):
        await (await node.schedule("sized", "x" * size)).result(20)
    assert len(started) <= 18
    go.set()
    await until(lambda: len(set(started)) == 30)
    assert max(answers) < 11 * MB


async def test_large_steps_and_results_are_read_a_few_at_a_time(node, producer, answers):
    async def large() -> str:
        return "x" * 3 * MB

    @node.handler("large")
    async def handler(job: Job[None]) -> str:
        text = await job.step("large", large)
        await job.wait_for_event("go", "go", 1)
        return text

    handles = await node.schedule_many("large", [None] * 10)
    for handle in handles:
        await reaches(handle, "waiting")
    await node.publish("go", 1)
    for handle in handles:
        await reaches(handle, "succeeded")
    results = await asyncio.gather(*(producer.job(handle.id).result(20) for handle in handles))
    assert [len(result) for result in results] == [3 * MB] * 10
    assert max(answers) < 10 * MB


async def test_retention_deletes_large_jobs_a_few_at_a_time(producer, db):
    await db.execute(SCHEDULE_LARGE, "old", 5 * MB, 5)
    await db.execute("SELECT bikesched_cancel(array_agg(id), NULL, true) FROM bikesched_jobs")
    expire = "SELECT bikesched_expire_jobs('cancelled', 'old', 'default', 0, coalesce($1::timestamptz, '2000-01-01'))"
    remaining, since = [], None
    for _ in range(3):
        since = await db.fetchval(expire, since)
        remaining.append(await db.fetchval("SELECT count(*) FROM bikesched_jobs"))
    assert (remaining, since) == ([3, 1, 0], None)


async def test_a_batch_that_times_out_is_sent_in_smaller_parts(make_node):
    async def send(session, items):
        await session.guard(session.connection.execute(f"SELECT pg_sleep({60 if len(items) > 2 else 0})"))
        return items

    async with make_node(work=False, statement_timeout=1) as node:
        batcher = Batcher(node_of(node).database.for_engine, send)
        assert await asyncio.wait_for(asyncio.gather(*map(batcher.submit, range(4))), 20) == [0, 1, 2, 3]


@pytest.mark.parametrize("state", ["running", "succeeded"])
async def test_a_claim_or_finish_that_times_out_is_sent_smaller(make_node, producer, db, state):
    await db.execute(f"""
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_sleep(60) FROM changed WHERE state = '{state}' HAVING count(*) > 5;
            RETURN NULL;
        END $$;
        CREATE TRIGGER slow AFTER UPDATE ON bikesched_jobs REFERENCING NEW TABLE AS changed EXECUTE FUNCTION slow()""")
    node, calls = make_node(statement_timeout=1), list[UUID]()

    @node.handler("plain")
    async def plain(job: Job[None]) -> None:
        calls.append(job.id)

    handles = await producer.schedule_many("plain", [None] * 8)
    await node.start()
    await asyncio.gather(*(handle.result(20) for handle in handles))
    assert len(calls) == 8


async def test_large_results_do_not_pile_up_in_a_node(make_node):
    node, held = make_node(slots=4), []

    @node.handler("large")
    async def large(job: Job[None]) -> str:
        held.append(len(node_of(node).running_jobs()))
        return "x" * 9 * MB

    await node.start()
    for handle in await node.schedule_many("large", [None] * 20):
        await reaches(handle, "succeeded")
    assert max(held) <= 8


async def test_a_result_that_cannot_be_stored_is_named_and_holds_up_no_other(node, db):
    await db.execute("""
        CREATE FUNCTION too_slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE query_canceled; END $$;
        CREATE TRIGGER too_slow BEFORE UPDATE ON bikesched_jobs FOR EACH ROW
        WHEN (octet_length(NEW.result) > 1000) EXECUTE FUNCTION too_slow()""")

    @node.handler("sized")
    async def sized(job: Job[int]) -> str:
        return "x" * job.payload

    *large, small = await node.schedule_many("sized", [2 * MB] * 3 + [1])
    assert await small.result(20) == "x"
    await until(lambda: len(node_of(node).setbacks()) == 3)
    reasons = " ".join((await node.health()).reasons)
    assert all(f"outcome of job {handle.id}" in reasons for handle in large) and "lock" not in reasons
    await db.execute("DROP TRIGGER too_slow ON bikesched_jobs")
    assert [len(await handle.result(20)) for handle in large] == [2 * MB] * 3
