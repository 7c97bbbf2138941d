"""An action changes the jobs that were counted, once, and leaves a record."""

import asyncio
from uuid import uuid4

import pytest

from bikesched import InvalidArgument, PermanentError, Retry
from bikesched._store import bulk_actions
from tests.admin.filling import fill
from tests.support.nodes import reaches


@pytest.mark.parametrize("action", ["retry", "delete"])
async def test_jobs_that_fail_after_the_count_are_left_and_a_second_submit_counts_once(node, db, action):
    await fill(db, "failed", 7)
    late = "reference > 'order-2'"
    await db.execute(f"UPDATE bikesched_jobs SET state = 'cancelled' WHERE {late}")
    selection = await node.admin.select(action, state="failed")
    assert (selection.count, [job.reference for job in selection.examples]) == (3, ["order-0", "order-1", "order-2"])
    assert [(cause.message, cause.count) for cause in selection.messages] == [("KeyError: no order 0", 3)]
    await db.execute(f"UPDATE bikesched_jobs SET state = 'failed' WHERE {late}")

    act = getattr(node.admin, action)
    assert await asyncio.gather(*(act(selection=selection.id, actor="ada") for _ in range(3))) == [3, 3, 3]
    assert await act(selection=str(selection.id)) == 3
    assert (await node.admin.counts())["failed"] == 4
    [entry] = await node.admin.audit(job=selection.examples[0].id)
    assert (entry.actor, entry.action, entry.count, entry.detail) == ("ada", action, 3, {"state": ["failed"]})


async def test_a_selection_of_several_parts(node, db):
    await fill(db, "succeeded", 12_000, at_once=500, names=3)
    selection = await node.admin.select("delete", state="succeeded", name=" ")
    await fill(db, "succeeded", 5)
    assert selection.count == await node.admin.delete(selection=selection.id) == 12_000
    [entry] = await node.admin.audit()
    assert (entry.count, len(entry.job_ids), entry.subject) == (12_000, 100, None)
    assert (await node.admin.counts())["succeeded"] == 5


async def test_a_selection_is_good_for_its_own_action_only(node):
    await node.schedule("mail")
    selection = await node.admin.select("cancel", name="mail")
    for call, problem in [
        (node.admin.delete(selection=selection.id), "made for cancel"),
        (node.admin.cancel(selection=selection.id, name="mail"), "no filter"),
        (node.admin.cancel(selection=uuid4()), "unknown"),
        (node.admin.select("delete", search=" "), "all=True"),
        (node.admin.select("destroy", all=True), "action must be"),
    ]:
        with pytest.raises(InvalidArgument, match=problem):
            await call


async def test_the_count_is_of_the_jobs_that_will_change(node):
    @node.handler("wait")
    async def wait(job):
        await (job.sleep("nap", 3600) if job.payload else job.wait_for_event("answer", "answered", 1))

    for handle in await node.schedule_many("wait", [True, False, False]):
        await reaches(handle, "waiting")
    await node.schedule("due"), await node.schedule("later", delay=3600)
    selection = await node.admin.select("run_now", all=True)
    assert selection.states == {"scheduled": 1, "waiting": 1}
    assert await node.admin.run_now(selection=selection.id) == 2


async def test_a_token_makes_a_repeated_call_count_once(node, db):
    await fill(db, "failed", 2)
    assert await node.admin.delete(state="failed", token="click") == 2
    await fill(db, "failed", 1)
    assert await node.admin.delete(state="failed", token="click") == 2
    assert (await node.admin.counts())["failed"] == 1

    first, again = await asyncio.gather(*(node.admin.schedule(" mail ", 1, queue="slow ", token="t") for _ in "12"))
    assert first == again and first.created
    assert [job.id for job in await node.admin.jobs(name="mail", queue="slow")] == [first.id]
    assert (await node.admin.schedule("mail", 2, queue="slow", token="t")).id != first.id

    first, again = await asyncio.gather(*(node.admin.publish("paid ", " 7", token="t") for _ in "12"))
    assert first == again and first.created
    assert [event.id for event in await node.admin.events(name="paid", key=7)] == [first.id]
    stored = [await node.admin.publish("paid", 8, idempotency_key="k", token=token) for token in "aab"]
    assert [one.created for one in stored] == [True, True, False]
    assert [entry.action for entry in await node.admin.audit()] == ["publish"] * 2 + ["schedule"] * 2 + ["delete"]


async def test_attempts_are_kept_as_they_were_through_a_retry(node, db):
    bookings, charges = [OSError("busy")], [PermanentError("no")]

    def fail_once(errors):
        if errors:
            raise errors.pop()

    @node.handler("trip")
    async def trip(job):
        await job.step("book", lambda: fail_once(bookings), retry=Retry(delay=0.01), compensate=lambda _: None)
        await job.step("charge", lambda: fail_once(charges))

    await reaches(handle := await node.schedule("trip"), "failed")
    before, retried_at = await node.admin.attempts(handle.id), await node.admin.now()
    await handle.retry()
    await handle.result(20)

    attempts = await node.admin.attempts(handle.id)
    assert attempts[: len(before)] == before
    assert [(a.step.rpartition("unwind:")[2], a.attempt, a.state) for a in attempts] == [
        ("book", 1, "failed"),
        ("book", 2, "succeeded"),
        ("charge", 1, "failed"),
        ("undo:book", 1, "succeeded"),
        ("book", 1, "succeeded"),
        ("charge", 1, "succeeded"),
    ]
    assert all(step.started_at > retried_at for step in (await handle.info()).steps)
    await node.admin.delete(all=True)
    assert await db.fetchval("SELECT count(*) FROM bikesched_step_attempts") == 0


async def test_a_child_that_is_retried_with_its_parent_is_counted_and_says_so(node, monkeypatch):
    monkeypatch.setattr(bulk_actions, "LOCKED_AT_ONCE", 1)
    refusals = [PermanentError("no")]

    @node.handler("pay")
    async def pay(job):
        if refusals:
            raise refusals.pop()

    @node.handler("trip")
    async def trip(job):
        await job.call("charge", "pay")

    await reaches(handle := await node.schedule("trip"), "failed")
    selection = await node.admin.select("retry", state="failed")
    assert (selection.count, await node.admin.retry(selection=selection.id, actor="ada")) == (2, 2)
    await handle.result(20)
    [child] = await node.admin.jobs(parent=handle.id)
    assert [(e.actor, e.reason) for e in await node.admin.history(child.id)] == [("ada", "its parent was retried")]
