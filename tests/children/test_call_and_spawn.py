"""One child at a time."""

import asyncio

import pytest

from bikesched import Job, JobCancelled, JobFailed, JobScheduled, Retry, WaitTimeout
from tests.steps.helpers import PATIENCE, declare, error_of, note, refuse, result_of, start
from tests.support.nodes import reaches
from tests.support.waiting import until


async def double(job: Job[int]) -> tuple[int, str | None]:
    return job.payload * 2, job.reference


async def sleeper(job):
    await job.sleep("long", 600)


async def child_of(node, db, step):
    return node.job(await until(lambda: db.fetchval("SELECT id FROM bikesched_jobs WHERE parent_step = $1", step)))


async def test_children_are_created_once_inherit_the_reference_and_are_observed(node, db):
    scheduled = []

    async def parent(job):
        spawned = await job.spawn("spawned", child, 1)
        assert await job.call("called", child, 2) == (4, "order-7")
        assert await spawned.result() == (2, "order-7")
        await job.sleep("replay", 0.02)

    child = declare(node, double)
    node.observe(lambda record: isinstance(record, JobScheduled) and scheduled.append(record.job_id))
    await (await node.schedule(declare(node, parent), reference="order-7")).result(PATIENCE)
    assert scheduled == [row["id"] for row in await db.fetch("SELECT id FROM bikesched_jobs ORDER BY created_at")]
    assert len(scheduled) == 3


async def test_with_one_slot_the_parent_wakes_however_its_child_ends(make_node, db):
    async def child(job):
        match job.payload:
            case "failure":
                await refuse()
            case "timeout":
                await asyncio.sleep(600)
            case "cancel" | "delete" | "crash":
                await job.sleep("long", 600)
        return "fine"

    async def parent(job):
        try:
            return await job.call(job.payload, "child", job.payload, attempts=1, run_timeout=0.5)
        except JobFailed as failure:
            return failure.error.type
        except JobCancelled as cancelled:
            return cancelled.reason

    async def crash(handle):
        """As if a node had just died under it once too often."""
        await db.execute(
            "UPDATE bikesched_jobs SET state = 'running', node_id = gen_random_uuid(), crashes = 7, blame = 10, "
            "awaiting = NULL, wake_at = NULL WHERE id = $1",
            handle.id,
        )
        await db.execute("SELECT bikesched_recover(NULL)")

    node = make_node(slots=1)
    declare(node, child)
    declare(node, parent)
    await node.start()
    for ending, act, expected in [
        ("success", None, "fine"),
        ("failure", None, "PermanentError"),
        ("timeout", None, "TimeoutError"),
        ("cancel", lambda handle: handle.cancel("by hand"), "by hand"),
        ("crash", crash, "ProcessCrashed"),
        ("delete", lambda handle: db.execute("DELETE FROM bikesched_jobs WHERE id = $1", handle.id), "it was deleted"),
    ]:
        handle = await node.schedule("parent", ending)
        if act:
            await reaches(victim := await child_of(node, db, ending), "waiting")
            await act(victim)
        assert await handle.result(PATIENCE) == expected


async def test_a_timeout_cancels_a_called_child_but_not_a_spawned_one(node, db):
    async def parent(job):
        with pytest.raises(WaitTimeout):
            await job.call("called", "sleeper", timeout=0.05)
        with pytest.raises(WaitTimeout):
            await (await job.spawn("spawned", "sleeper")).result(timeout=0.05)

    declare(node, sleeper)
    await result_of(node, parent)
    await reaches(await child_of(node, db, "called"), "cancelled")
    await reaches(await child_of(node, db, "spawned"), "waiting")


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
async def test_a_tree_is_undone_from_its_leaves_and_detached_children_go_on(node, db, ending):
    undone = []

    async def level(job):
        await job.step("book", note, [], job.payload, compensate=undone.append)
        if job.payload == 0:
            await job.spawn("detached", "sleeper", detach=True)
        if job.payload < 2:
            await job.spawn(f"level {job.payload + 1}", "level", job.payload + 1)
        await job.wait_for_event("fail", "fail", job.payload)
        await refuse()

    declare(node, sleeper)
    handle = await start(node, level, 0)
    await reaches(await child_of(node, db, "level 2"), "waiting")
    await (handle.cancel() if ending == "cancelled" else node.publish("fail", 0))
    await reaches(handle, ending)
    assert undone == [2, 1, 0]
    await reaches(await child_of(node, db, "detached"), "waiting")


async def test_waiting_on_a_handle_inside_a_handler_is_refused(node):
    async def parent(job):
        await node.job(job.id).result()

    assert "job.call()" in (await error_of(await start(node, parent, retry=Retry(delay=600)))).message
