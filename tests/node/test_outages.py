"""A database that goes away, goes silent, or loses its answers."""

import asyncio

import pytest

from bikesched import DatabaseUnavailable, PermanentError
from tests.node.worker import handlers, round_trip
from tests.support.nodes import ONCE, reaches
from tests.support.waiting import until


async def test_a_killed_listener_is_replaced_and_misses_nothing(proxy, make_node, db):
    async with make_node(proxy.dsn) as worker, make_node(work=False) as producer:
        worker.include(handlers)
        await round_trip(worker)
        proxy.freeze(existing_only=True)  # so that it is notified neither of its end nor of the next job
        killed = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE datname = current_database()"
        listeners = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid = hashtext('listeners')::oid"
        assert await db.fetchval(f"{killed} AND pid IN ({listeners})") == 1
        in_the_gap = await producer.schedule("echo", 1)
        proxy.restore()
        assert await in_the_gap.result(20) == 1
        await round_trip(producer)


async def test_connections_that_go_silent_are_replaced_and_miss_nothing(proxy, make_node):
    async with make_node(proxy.dsn, node_timeout=2) as worker, make_node(work=False) as producer:
        worker.include(handlers)
        await round_trip(worker)
        proxy.freeze(existing_only=True)
        await round_trip(producer)
        await round_trip(worker)


@pytest.mark.parametrize(("outage", "node_timeout"), [(0.3, 30), (2, 1.5)])
async def test_work_that_ends_in_an_outage_is_recorded_afterwards(proxy, make_node, outage, node_timeout):
    node, runs = make_node(proxy.dsn, node_timeout=node_timeout), []

    @node.handler("once")
    async def once(job):
        runs.append(job.attempt)
        proxy.cut()
        asyncio.get_running_loop().call_later(outage, proxy.restore)
        return "done"

    await node.start()
    assert await (await node.schedule(once)).result(20) == "done"
    assert runs == [1]


async def test_a_call_waits_out_a_short_outage_and_raises_in_a_long_one(proxy, make_node, db):
    async with make_node(proxy.dsn, work=False, statement_timeout=1.5) as node:
        proxy.cut()
        asyncio.get_running_loop().call_later(0.1, proxy.restore)
        await node.schedule("job")
        proxy.cut()
        with pytest.raises(DatabaseUnavailable):
            await node.schedule("job")
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 1


async def test_a_node_that_is_cut_off_cancels_its_handlers_before_another_takes_them(proxy, make_node):
    cut_off, other, story = make_node(proxy.dsn, node_timeout=2), make_node(), []

    @cut_off.handler("only-one", retry=ONCE)
    async def first(job):
        try:
            story.append("first began")
            await asyncio.Event().wait()
        finally:
            story.append("first ended")

    @other.handler("only-one", retry=ONCE)
    async def second(job):
        story.append("second began")

    cut_off.include(handlers)
    await cut_off.start()
    job_id = (await cut_off.schedule(first)).id
    await until(lambda: story)
    await other.start()
    proxy.freeze()
    await other.job(job_id).result(20)
    assert story == ["first began", "first ended", "second began"]
    proxy.restore()
    await round_trip(cut_off)


async def test_a_lost_answer_repeats_no_schedule_outcome_or_cancel(proxy, make_node, db):
    node, runs = make_node(proxy.dsn), []

    @node.handler("job")
    async def job(job):
        runs.append(job.id)
        proxy.drop_next_answer(containing=b"the result")
        return "the result"

    await node.start()
    for key in (None, "key"):
        proxy.drop_next_answer(containing=b"the payload")
        handle = await node.schedule(job, "the payload", delay=0.2, idempotency_key=key)
        assert (handle.created, await handle.result(20)) == (True, "the result")
        await until(lambda: proxy.answers_dropped == 2 * len(runs))
    later = await node.schedule(job, delay=3600)
    proxy.drop_next_answer(containing=b"the reason")
    assert await later.cancel("the reason")
    assert (proxy.answers_dropped, len(runs), await db.fetchval("SELECT count(*) FROM bikesched_jobs")) == (5, 2, 3)


async def test_a_claim_whose_answer_is_lost_is_handed_back(proxy, make_node):
    node, calls = make_node(proxy.dsn), []

    @node.handler("doomed")
    async def doomed(job):
        calls.append(job.attempt)
        proxy.drop_next_answer(containing=b"doomed\tdefault\t0\tagain")  # the claim for its failure handler
        raise PermanentError

    @node.on_failure(doomed)
    async def dead_letter(job, error):
        calls.append(error.type)

    await node.start()
    proxy.drop_next_answer(containing=b"doomed\tdefault\t0\tfirst")
    async with make_node(work=False) as producer:
        await reaches(await producer.schedule(doomed), "failed")
    assert (calls, proxy.answers_dropped) == ([1, "PermanentError"], 2)


@pytest.mark.parametrize("key", [None, "key"])
async def test_a_job_that_was_claimed_as_it_was_stored_runs_once_if_that_answer_is_lost(proxy, make_node, db, key):
    node, attempts = make_node(proxy.dsn, slots=1), []

    @node.handler("job")
    async def job(job):
        attempts.append(job.attempt)

    await node.start()
    proxy.drop_next_answer(containing=b"the payload")
    handle = await node.schedule(job, "the payload", idempotency_key=key)
    await handle.result(20)
    assert (handle.created, attempts, proxy.answers_dropped) == (True, [1], 1)
    claims = await db.fetchval("SELECT array_agg(run) FROM bikesched_jobs")
    assert claims == [2]  # the lost one, and the one that ran it


async def test_a_statement_that_was_given_up_on_does_not_stay_behind_on_the_server(make_node, db):
    async with make_node(work=False, node_timeout=1, statement_timeout=600) as node:
        async with db.transaction():
            await db.execute("LOCK bikesched_jobs")
            waiting = "SELECT min(pid) FROM pg_locks WHERE relation = 'bikesched_jobs'::regclass AND NOT granted"
            scheduling = asyncio.create_task(node.schedule("job"))
            first = await until(lambda: db.fetchval(waiting))
            await until(lambda: db.fetchval("SELECT count(*) = 0 FROM pg_locks WHERE pid = $1", first))
        await scheduling
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 1


async def test_a_retry_whose_answer_is_lost_says_that_it_worked(proxy, make_node, db):
    async with make_node(proxy.dsn, work=False) as node:
        handle = await node.schedule("job")
        await handle.cancel()
        # The retry gives way to a locked row, so a trigger holds it up instead.
        await db.execute("""
            CREATE FUNCTION hold_up() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
            AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
            CREATE TRIGGER hold_up AFTER UPDATE ON bikesched_jobs FOR EACH ROW EXECUTE FUNCTION hold_up()""")
        async with db.transaction():
            await db.execute("SELECT pg_advisory_xact_lock(1)")
            retrying = asyncio.create_task(handle.retry())
            blocked = "SELECT true FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
            await until(lambda: db.fetchval(blocked))
            proxy.freeze()
        await until(lambda: db.fetchval("SELECT state = 'scheduled' FROM bikesched_jobs"))
        proxy.cut()
        proxy.restore()
        assert (await retrying, await handle.retry()) == (True, False)
