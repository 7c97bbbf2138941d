"""Coalescing and debouncing."""

import asyncio

import pytest

from bikesched import InvalidArgument, JobCancelled, PermanentError
from tests.limits.support import Gated, results, with_witness
from tests.support.nodes import reaches
from tests.support.waiting import until


@pytest.mark.parametrize("own_connection", [False, True])
async def test_calls_coalesce_into_one_job_with_the_newest_payload(producer, make_node, db, own_connection):
    options = {"unique_key": "k", "connection": db if own_connection else None}
    handles = [await producer.schedule("job", n, **options) for n in range(3)]
    handles += await producer.schedule_many("job", range(3, 900), **options)
    assert {handle.id for handle in handles} == {handles[0].id}
    assert [handle for handle in handles if handle.created] == handles[:1]
    assert (await producer.schedule("other", **options)).created
    node = make_node()
    gated = Gated(node)
    gated.release()
    await node.start()
    await handles[0].result(20)
    assert gated.started == [899]
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE name = 'job'") == 1


async def test_a_started_job_gets_a_single_successor_whoever_asks(node, producer):
    gated, settle = Gated(node), with_witness(node)
    first = await node.schedule("job", "first", unique_key="k")
    await gated.has_started(1)
    later = await asyncio.gather(*(by.schedule("job", n, unique_key="k") for n in range(20) for by in (node, producer)))
    last = await producer.schedule("job", "last", unique_key="k")
    assert {handle.id for handle in later} == {last.id} != {first.id}
    await settle()
    assert gated.started == ["first"]
    gated.release()
    await last.result(20)
    assert (gated.started, gated.most) == (["first", "last"], 1)


async def test_the_last_call_is_never_lost_in_a_race_with_the_start(node, producer):
    gated = Gated(node)
    gated.release()
    for n in range(150):
        last = await producer.schedule("job", n, unique_key="k")
    await last.result(20)
    assert gated.started == sorted(set(gated.started))
    assert gated.started[-1] == 149


async def test_debounce_starts_the_delay_anew(node):
    gated = Gated(node)
    gated.release()
    handle = await node.schedule("job", 1, unique_key="k", debounce=3600)
    before = await handle.info()
    await node.schedule("job", 2, unique_key="k", debounce=3600)
    assert (await handle.info()).run_at > before.run_at
    await node.schedule("job", 3, unique_key="k", debounce=0.05)
    await handle.result(20)
    assert gated.started == [3]
    with pytest.raises(InvalidArgument, match="debounce needs a unique_key"):
        await node.schedule("job", debounce=1)


async def test_a_job_that_is_put_off_gives_back_its_groups_permit(node):
    Gated(node, group_concurrency=1).release()
    settle = with_witness(node)
    await node.queue("default").pause()
    await node.schedule("job", group="g", unique_key="k")
    behind = await node.schedule("job", group="g")
    await settle()
    await node.schedule("job", group="g", unique_key="k", debounce=3600)
    await node.queue("default").resume()
    await behind.result(20)


async def test_a_call_does_not_join_a_job_that_has_missed_its_start(producer, make_node, db):
    expired = await producer.schedule("job", "old", unique_key="k", start_within=0.05)
    await until(lambda: db.fetchval("SELECT start_by < now() FROM bikesched_jobs"))
    fresh = await producer.schedule("job", "new", unique_key="k")
    node = make_node()
    gated = Gated(node)
    gated.release()
    await node.start()
    await fresh.result(20)
    assert gated.started == ["new"]
    assert (await expired.info()).state == "cancelled"


async def test_an_open_transaction_does_not_hold_the_job_that_it_joins(node, db):
    gated, settle = Gated(node), with_witness(node)
    await node.queue("default").pause()
    first = await node.schedule("job", "first", unique_key="k")
    async with db.transaction():
        await node.schedule("job", "second", unique_key="k", connection=db)
        await node.queue("default").resume()
        await gated.has_started(1)
    # The job started before the commit, so the call has become its successor, which later calls join.
    successor = await node.schedule("job", "third", unique_key="k")
    assert (await node.schedule("job", "fourth", unique_key="k", connection=db)).id == successor.id
    await settle()
    gated.release()
    await results([first, successor])
    assert gated.started == ["first", "fourth"]


async def test_a_retried_job_runs_after_the_newer_one_that_holds_its_key(node):
    runs, settle = [], with_witness(node)

    @node.handler("job")
    async def work(job):
        runs.append(job.payload)
        if runs == ["old"]:
            raise PermanentError("broken")
        await job.wait_for_event("go", "go", "now")

    old = await node.schedule("job", "old", unique_key="k")
    await reaches(old, "failed")
    new = await node.schedule("job", "new", unique_key="k")
    await reaches(new, "waiting")
    assert await old.retry()
    await settle()
    assert runs == ["old", "new"]
    await node.publish("go", "now")
    await results([old, new])
    assert runs[:4] == ["old", "new", "new", "old"]


async def test_a_retried_job_that_never_started_coalesces_with_the_newer_one(node):
    old = await node.schedule("job", "old", unique_key="k")
    await old.cancel()
    new = await node.schedule("job", "new", unique_key="k")
    assert await old.retry()
    with pytest.raises(JobCancelled, match="coalesced"):
        await old.result(20)
    gated = Gated(node)
    gated.release()
    await new.result(20)
    assert gated.started == ["new"]


async def test_a_recovered_job_runs_before_its_successor(spawn, dsn, producer, make_node):
    doomed = spawn("tests.limits.fleet", dsn, 2)
    first = await producer.schedule("rated", ["a/0", 3600], unique_key="k")
    await doomed.wait_for_output("start ", 60)
    successor = await producer.schedule("rated", ["a/1", 0], unique_key="k")
    doomed.kill()
    node = make_node()
    gated = Gated(node, "rated")
    gated.release()
    await node.start()
    await results([first, successor])
    assert [label for label, _ in gated.started] == ["a/0", "a/1"]
