import asyncio
from contextlib import suppress

import pytest

from bikesched import DatabaseError, InvalidArgument, JobFailed, JobNotFound, PermanentError, Retry
from bikesched._store import bulk_actions
from tests.admin.filling import fill
from tests.support.nodes import reaches
from tests.support.waiting import until


async def test_no_filter_is_refused_unless_all_is_meant(node):
    await node.schedule_many("mail", [1, 2])
    for action in (node.admin.retry, node.admin.cancel, node.admin.run_now, node.admin.delete):
        for filters in ({}, {"reference": None}):
            with pytest.raises(InvalidArgument, match="all=True"):
                await action(**filters)
        assert await action(id=[]) == await action(state=[]) == 0
    assert await node.admin.retry(state="scheduled") == 0
    assert await node.admin.cancel(all=True) == 2
    assert await node.admin.delete(all=True) == 2


async def test_jobs_that_fail_again_at_once_are_retried_once(node, db, monkeypatch):
    monkeypatch.setattr(bulk_actions, "FOUND_AT_ONCE", 70)
    monkeypatch.setattr(bulk_actions, "LOCKED_AT_ONCE", 20)
    await fill(db, "failed", 300, at_once=45)
    runs = []

    @node.handler("job-0")
    async def fail(job):
        runs.append(job.id)
        raise PermanentError("again")

    assert await node.admin.retry(state="failed") == 300
    await until(lambda: db.fetchval("SELECT count(*) = 300 FROM bikesched_jobs WHERE error->>'message' = 'again'"))
    assert len(runs) == len(set(runs)) == 300


async def test_who_did_what_is_kept_without_history_and_goes_with_the_job(node, db):
    handle = await node.schedule("mail", delay=3600)
    await node.admin.run_now(id=handle.id, actor="ada")
    await node.admin.cancel(id=handle.id, actor="bob", reason="sent by hand")
    await node.admin.cancel(id=handle.id, actor="too late")
    await node.admin.retry(id=handle.id, actor="ada")
    assert [(entry.action, entry.actor, entry.reason) for entry in await node.admin.history(handle.id)] == [
        ("run_now", "ada", None),
        ("cancel", "bob", "sent by hand"),
        ("retry", "ada", None),
    ]
    await db.execute("DELETE FROM bikesched_jobs")
    assert await db.fetchval("SELECT count(*) FROM bikesched_actions") == 0
    with pytest.raises(JobNotFound):
        await node.admin.history(handle.id)


async def test_history_has_states_and_actions_in_order(make_node):
    async with make_node(history=3600, node_name="here") as node:

        @node.handler("flaky", retry=Retry(delay=3600))
        async def flaky(job):
            if job.attempt == 1:
                raise OSError("not yet")

        handle = await node.schedule("flaky")

        async def has_failed():
            return (await handle.info()).error

        await until(has_failed)
        await node.admin.run_now(name="flaky")
        await handle.result(20)
        history = await node.admin.history(handle.id)
    expected = ["scheduled", "running", "scheduled", "run_now", "running", "succeeded"]
    assert [entry.state or entry.action for entry in history] == expected
    assert (history[1].node, history[2].error.message, history[3].actor) == ("here", "not yet", "here")


async def test_run_now_ends_one_sleep_and_never_a_wait_for_an_event(node):
    @node.handler("slow")
    async def slow(job):
        await job.sleep("nap", 3600)
        return await job.wait_for_event("answer", "answered", 1, timeout=3600)

    handle = await node.schedule("slow")
    await reaches(handle, "waiting")
    assert await node.admin.run_now(id=handle.id) == 1
    await reaches(handle, "waiting")
    assert await node.admin.run_now(id=handle.id) == 0
    await node.publish("answered", 1, "yes")
    assert await handle.result(20) == "yes"


async def test_a_locked_job_holds_up_no_other_and_is_not_forgotten(make_node, db):
    async with make_node(statement_timeout=3) as node:
        first, *others = await node.schedule_many("mail", range(5))
        async with db.transaction():
            await db.execute("SELECT FROM bikesched_jobs WHERE id = $1 FOR UPDATE", first.id)
            with pytest.raises(DatabaseError, match=f"changed 4 jobs, but not 1 more .* {first.id}"):
                await node.admin.cancel(name="mail")
            deleting = asyncio.create_task(node.admin.delete(name="mail"))
            await until(lambda: db.fetchval("SELECT count(*) = 1 FROM bikesched_jobs"))
        assert await deleting == 1 + len(others)


async def booked_trip(node, undo):
    @node.handler("trip")
    async def trip(job):
        await job.step("book", lambda: "seat", compensate=undo)
        await job.sleep("travel", 3600)

    handle = await node.schedule("trip")
    await reaches(handle, "waiting")
    return handle


async def test_a_live_job_is_undone_before_it_is_deleted(node, monkeypatch):
    monkeypatch.setattr(bulk_actions, "UNWINDING_TIMEOUT", 20)
    undone = []
    handle = await booked_trip(node, lambda seat: undone.append(seat))
    assert await node.admin.delete(state="waiting") == 1
    assert undone == ["seat"]
    with pytest.raises(JobNotFound):
        await handle.info()


async def test_a_job_that_cannot_be_undone_is_not_deleted(node):
    def refuse(seat):
        raise PermanentError("no refunds")

    handle = await booked_trip(node, refuse)
    assert await node.admin.delete(id=handle.id) == 0
    await reaches(handle, "compensation_failed")
    assert (await node.admin.attention()).compensation_failed == 1
    assert await node.admin.delete(id=handle.id) == 1


async def test_a_deleted_job_goes_when_it_is_undone_however_late(make_node, db, monkeypatch):
    monkeypatch.setattr(bulk_actions, "UNWINDING_TIMEOUT", 0.05)
    monkeypatch.setattr("bikesched._node.services.retention.INTERVAL", 1)
    undone = []
    async with make_node() as node:
        handle = await booked_trip(node, lambda seat: undone.append(seat))
        await node.queue("default").pause()
        assert await node.admin.delete(all=True) == 0
        assert (await node.admin.job(handle.id)).deleting
        await node.queue("default").resume()
        await until(lambda: db.fetchval("SELECT count(*) = 0 FROM bikesched_jobs"))
        [entry] = await node.admin.audit(job=handle.id)
    assert (undone, entry.action, entry.subject, entry.count) == (["seat"], "delete", "trip", 1)


async def test_deleting_spares_the_children_that_a_live_parent_needs(node):
    @node.handler("child")
    async def child(job):
        return await job.wait_for_event("go", "go", job.payload)

    @node.handler("parent")
    async def parent(job):
        return await job.map("both", "child", [1, 2])

    handle = await node.schedule("parent")
    await node.publish("go", 1, "a")

    async def one_is_done():
        return (await node.admin.job(handle.id)).children == {"succeeded": 1, "waiting": 1}

    await until(one_is_done)
    assert await node.admin.delete(state="succeeded") == 0
    children = [job.id for job in await node.admin.jobs(parent=handle.id)]
    selection = await node.admin.select("delete", id=children)
    assert (selection.count, selection.needed_by_parents, await node.admin.delete(id=children)) == (0, 2, 0)
    assert (await node.admin.select("delete", all=True)).count == 3
    await node.publish("go", 2, "b")
    assert await handle.result(20) == ["a", "b"]
    assert await node.admin.delete(parent=handle.id) == 2


async def test_a_failed_parent_can_be_retried_after_deleting_by_filter(node):
    broken = {2}

    @node.handler("child")
    async def child(job):
        if job.payload in broken:
            raise PermanentError("not yet")
        return job.payload

    @node.handler("parent")
    async def parent(job):
        return await job.map("both", "child", [1, 2], parallelism=1)

    await reaches(handle := await node.schedule("parent"), "failed")
    assert await node.admin.delete(state="succeeded") == await node.admin.delete(name="child") == 0
    broken.clear()
    await handle.retry()
    assert await handle.result(20) == [1, 2]


@pytest.mark.parametrize("state", ["failed", "waiting"])
async def test_a_whole_family_is_deleted_in_one_call(node, monkeypatch, state):
    monkeypatch.setattr(bulk_actions, "UNWINDING_TIMEOUT", 20)

    @node.handler("generation")
    async def generation(job):
        if job.payload < 3:
            with suppress(JobFailed):
                await job.call("next", "generation", job.payload + 1)
        if job.payload == 0 and state == "waiting":
            await job.sleep("rest", 3600)
        raise PermanentError("no")

    handle = await node.schedule("generation", 0)

    async def children_have_failed():
        return (await node.admin.counts())["failed"] >= 3

    await until(children_have_failed)
    await reaches(handle, state)
    assert await node.admin.delete(name="generation") == 4
