"""Pauses, concurrency, rates and start deadlines."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from bikesched import Handlers, InvalidArgument, JobCancelled, Rate, WrongType
from bikesched._store.session import Session
from tests.limits.support import Gated, results, with_witness
from tests.support.nodes import is_dispatching, reaches
from tests.support.waiting import until


async def test_a_pause_holds_one_queue_on_every_node_until_resumed(make_node):
    first, second = make_node(), make_node()
    mail, settle = Gated(second, queue="mail"), with_witness(second)
    await first.start()
    await second.start()
    running = await first.schedule("job", "before")
    await mail.has_started(1)
    await first.queue("mail").pause()
    held = await first.schedule("job", "during")
    mail.release()
    await running.result(20)
    await settle()
    assert mail.started == ["before"]
    await first.queue("mail").resume()
    await held.result(20)


async def test_a_handler_added_to_a_running_node_starts_nothing_before_its_limit_is_stored(make_node, db):
    node = make_node()
    Gated(node, "unlimited", priority=-1).release()
    await node.start()
    async with db.transaction():
        await db.execute("INSERT INTO bikesched_handlers (name, queue, priority) VALUES ('job', 'default', 0)")
        gated = Gated(node, concurrency=1)  # storing its limit waits for the row above
        handles = await node.schedule_many("job", [1, 2, 3])
        await (await node.schedule("unlimited", delay=0.05)).result(20)
        assert gated.started == []
    await gated.has_started(1)
    gated.release()
    await results(handles)
    assert gated.most == 1


async def test_no_job_is_claimed_once_a_pause_has_returned(node, db):
    Gated(node, concurrency=1).release()
    await (await node.schedule("job")).result(20)
    waiting = "SELECT count(*) FROM pg_locks WHERE objid = hashtext($1)::oid AND NOT granted"
    async with db.transaction():
        await db.execute("SELECT bikesched_lock('limit job')")  # stops a claim midway
        await node.schedule("job")
        await until(lambda: db.fetchval(waiting, "limit job"))
        pause = asyncio.create_task(node.queue("default").pause())
        await until(lambda: db.fetchval(waiting, "claims"))
        assert not pause.done()
    await pause


async def test_a_pause_ends_at_its_time(node):
    Gated(node).release()
    await node.queue("default").pause()
    handle = await node.schedule("job")
    end = datetime.now(UTC) + timedelta(seconds=0.3)
    await node.queue("default").pause(until=end)
    await handle.result(20)
    assert (await handle.info()).started_at >= end


async def test_concurrency_counts_all_nodes_and_slots_each_one(make_node):
    nodes = [make_node(), make_node()]
    shared = [Gated(node, "shared", concurrency=3) for node in nodes]
    local = [Gated(node, "local", slots=2) for node in nodes]
    settle = with_witness(nodes[0])
    await asyncio.gather(*(node.start() for node in nodes))
    handles = [*await nodes[0].schedule_many("shared", range(20)), *await nodes[0].schedule_many("local", range(20))]
    await until(lambda: sum(gated.running for gated in shared + local) >= 7)
    await settle()
    assert sum(gated.running for gated in shared) == 3
    for gated in shared + local:
        gated.release()
    await results(handles)
    assert [gated.most for gated in local] == [2, 2]


@pytest.mark.parametrize("limits", [{"concurrency": 1}, {"rate": Rate(1, per=0.05)}], ids=str)
async def test_a_limit_is_shared_between_queues_that_different_nodes_work(make_node, limits):
    busy, other = make_node(queues=["busy"]), make_node(queues=["other"])
    started = []
    for node in (busy, other):

        @node.handler("job", **limits)
        async def work(job):
            started.append(job.payload)
            await asyncio.sleep(0.02)

        await node.start()
    await busy.schedule_many("job", ["busy"] * 500, queue="busy")
    await until(lambda: started)
    await results(await busy.schedule_many("job", ["urgent"] * 10, queue="other", priority=1))
    first = started.index("urgent")
    assert first < 400
    assert started[first : first + 10].count("urgent") >= 8


async def test_room_that_is_left_for_a_node_that_has_gone_is_not_lost(make_node, db):
    busy, other = make_node(queues=["busy"]), make_node(queues=["other"])
    gated = Gated(busy, concurrency=1)
    Gated(other, concurrency=1)
    await busy.start()
    handles = await busy.schedule_many("job", range(3), queue="busy")
    await gated.has_started(1)
    async with other:
        await other.schedule("job", queue="other", priority=1)
        await until(lambda: db.fetchval("SELECT count(*) FROM bikesched_rivals WHERE lane LIKE '%other%'"))
    gated.release()
    await results(handles)


async def test_a_waiting_job_uses_no_concurrency(make_node):
    node = make_node()

    @node.handler("job", concurrency=1)
    async def wait(job):
        await job.wait_for_event("go", "go", "all")

    await node.start()
    handles = await node.schedule_many("job", range(3))
    for handle in handles:
        await reaches(handle, "waiting")
    await node.publish("go", "all")
    await results(handles)


async def test_the_latest_node_to_start_sets_the_limits(make_node):
    old, stricter, looser = make_node(), make_node(queues=["other"]), make_node(queues=["other"])
    gated, settle = Gated(old), with_witness(old)
    Gated(stricter, concurrency=1)
    Gated(looser, concurrency=3)
    await old.start()
    await stricter.start()
    await old.schedule_many("job", range(9))
    await settle()
    assert gated.started == [0]
    gated.release(1)
    await gated.has_started(2)
    await looser.start()
    await gated.has_started(4)
    await settle()
    assert gated.running == 3


@pytest.mark.parametrize("holder", ["pause", "concurrency", "group_concurrency", "unique_key", "no handler"])
async def test_a_job_that_does_not_start_in_time_is_cancelled(make_node, holder):
    node = make_node()
    gated = Gated(node, **({holder: 1} if "concurrency" in holder else {}))
    await node.start()
    options = {"group": "g", "unique_key": "k" if holder == "unique_key" else None}
    first = await node.schedule("job", "first", start_within=3600, **options)
    await gated.has_started(1)
    if holder == "pause":
        await node.queue("default").pause()
    late = await node.schedule("other" if holder == "no handler" else "job", "late", start_within=0.05, **options)
    with pytest.raises(JobCancelled, match="start_within"):
        await late.result(20)
    gated.release()
    await first.result(20)
    assert gated.started == ["first"]


async def test_start_within_counts_from_the_due_time_and_binds_only_the_first_start(node, db):
    @node.handler("job")
    async def nap(job):
        await job.wait_for_event("go", "go", "now")

    delayed, started = (
        await node.schedule("job", delay=3600, start_within=60),
        await node.schedule("job", start_within=60),
    )
    await reaches(started, "waiting")
    await db.execute(
        "CREATE OR REPLACE FUNCTION bikesched_now() RETURNS timestamptz RETURN clock_timestamp() + interval '1 hour';"
        "SELECT bikesched_notify('poll')"
    )
    await reaches(delayed, "waiting")
    await node.publish("go", "now")
    await results([delayed, started])


@pytest.mark.parametrize(
    ("limits", "options"),
    [
        ({}, {"queue": "paused"}),
        ({"concurrency": 1}, {}),
        ({"slots": 1}, {}),
        ({"rate": Rate(1, per=3600)}, {}),
        ({"group_concurrency": 1}, {"group": "full"}),
        ({"group_rate": Rate(1, per=3600)}, {"group": "full"}),
    ],
    ids=str,
)
async def test_a_backlog_delays_nothing_and_keeps_no_node_busy(make_node, monkeypatch, limits, options):
    node = make_node(shutdown_timeout=0)
    backlog, other = Gated(node, **limits), Gated(node, "other")
    other.release()
    await node.start()
    await node.queue("paused").pause()
    await node.schedule_many("job", range(10_000), priority=9, **options)
    await (await node.schedule("other")).result(20)
    await backlog.has_started(1 if limits else 0)
    if "group" in options:
        await node.schedule("job", "another group", group="free")
        assert await backlog.has_started(2) == [0, "another group"]

    statements, guard = [], Session.guard
    monkeypatch.setattr(Session, "guard", lambda *arguments: statements.append(1) or guard(*arguments))

    async def quiet_for_a_while():
        statements.clear()
        await asyncio.sleep(0.3)
        return not statements

    await until(quiet_for_a_while)
    assert len(backlog.started) == bool(limits) + ("group" in options)


@pytest.mark.parametrize(
    ("option", "value"), [("concurrency", 0), ("group_concurrency", 1.5), ("slots", True), ("rate", 100)]
)
def test_a_wrong_limit_is_refused_by_name(option, value):
    with pytest.raises((InvalidArgument, WrongType), match=option):
        Handlers().handler("job", **{option: value})


async def test_a_job_does_not_overtake_a_more_urgent_one_before_a_freed_limit_is_announced(make_node, producer, db):
    node, started = make_node(), []

    @node.handler("single", concurrency=1)
    async def single(job):
        started.append(job.payload)

    @node.handler("witness")
    async def witness(job): ...

    await node.start()
    await db.execute("UPDATE bikesched_handlers SET concurrency = 0 WHERE name = 'single'")
    urgent = await producer.schedule("single", "urgent", priority=10)
    await until(lambda: db.fetchval("SELECT count(*) FROM bikesched_rivals"))
    await until(lambda: not is_dispatching(node))
    await db.execute("UPDATE bikesched_handlers SET concurrency = 1 WHERE name = 'single'")  # sends no notification
    plain = await producer.schedule("single", "plain")
    await (await producer.schedule("witness")).result(20)
    await producer.queue("default").resume()
    await asyncio.gather(urgent.result(20), plain.result(20))
    assert started == ["urgent", "plain"]
