"""`handle.retry()` goes on from where the job stopped."""

import pytest

from bikesched import PermanentError, Retry, TypedEvent, current_step
from tests.steps.helpers import PATIENCE, declare, error_of, note, refuse, start
from tests.support.nodes import reaches
from tests.support.waiting import until


async def test_completed_steps_stay_and_only_an_undone_step_gets_a_new_key(node):
    calls = []

    async def do():
        calls.append((current_step().name, current_step().key))
        if len(calls) == 3:
            raise PermanentError

    async def handler(job):
        await job.step("kept", do)
        await job.step("undone", do, compensate=lambda _: None)
        await job.step("failed", do)
        return job.attempt

    handle = await start(node, handler)
    await error_of(handle)
    assert await handle.retry()
    assert await handle.result(PATIENCE) == 1
    assert [name for name, _ in calls] == ["kept", "undone", "failed", "undone", "failed"]
    assert calls[1] != calls[3] and calls[2] == calls[4]
    assert not await handle.retry()


async def test_a_step_between_two_attempts_keeps_its_key(node):
    calls = []

    async def charge():
        calls.append((current_step().attempt, current_step().key))
        if len(calls) == 1:
            raise TimeoutError("it may have gone through")

    async def handler(job):
        await job.step("charge", charge, retry=Retry(delay=600))

    handle = await start(node, handler)
    await reaches(handle, "waiting")
    await handle.cancel()
    await handle.retry()
    await handle.result(PATIENCE)
    assert calls == calls[:1] * 2


async def test_a_wait_that_timed_out_waits_again(node):
    timeouts = [0]

    async def handler(job):
        return await job.wait_for_event("approval", "approved", 1, timeout=timeouts[-1])

    handle = await start(node, handler)
    await error_of(handle)
    timeouts.append(600)
    await handle.retry()
    await reaches(handle, "waiting")
    await node.publish("approved", 1, "yes")
    assert await handle.result(PATIENCE) == "yes"


async def test_after_compensation_failed_it_retries_only_those_compensations(node):
    log = []

    async def undo(name):
        log.append(name)
        if log == ["b"]:
            raise PermanentError

    async def handler(job):
        for name in "ab":
            await job.step(name, str, name, compensate=undo)
        await job.cancel()

    handle = await start(node, handler)
    await reaches(handle, "compensation_failed")
    await handle.retry()
    assert (await reaches(handle, "cancelled")).error is None
    assert log == ["b", "a", "b"]


@pytest.mark.parametrize("parallelism", [None, 1])
async def test_it_goes_down_a_tree_and_leaves_what_succeeded(node, db, parallelism):
    broken, worked = {3}, []

    async def leaf(job):
        if job.payload in broken:
            await refuse()
        return await job.step("work", note, worked, job.payload)

    async def middle(job):
        return await job.map("leaves", "leaf", range(6), parallelism=parallelism)

    async def root(job):
        return await (await job.spawn("middle", "middle")).result()

    declare(node, leaf)
    declare(node, middle)
    handle = await start(node, root)
    await error_of(handle)
    succeeded = "SELECT id, run FROM bikesched_jobs WHERE state = 'succeeded'"
    before = await db.fetch(succeeded)
    broken.clear()
    await handle.retry()
    assert await handle.result(PATIENCE) == list(range(6))
    after = await db.fetch(succeeded)
    assert len(after) == await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 8
    assert set(before) < set(after)


async def test_a_child_that_waits_its_turn_in_a_map_can_still_be_undone(node, db):
    undone = []

    async def child(job):
        await job.step("a", int, job.payload, compensate=undone.append)
        await job.sleep("long", 600)

    async def parent(job):
        await job.map("all", "child", [1, 2], parallelism=1)

    declare(node, child)
    handle = await start(node, parent)
    await until(lambda: db.fetchval("SELECT count(*) = 2 FROM bikesched_jobs WHERE state = 'waiting'"))
    await handle.cancel(compensate=False)
    await reaches(handle, "cancelled")
    async with db.transaction():  # so that the child is not admitted in between
        await db.execute("SELECT bikesched_retry($1), bikesched_cancel($1, NULL, true)", [handle.id])
    await reaches(handle, "cancelled")
    assert undone == [1]


async def test_a_wait_passes_over_events_that_do_not_fit_unless_its_type_is_mended(node):
    types = {"strict": str, "mended": str}

    async def handler(job):
        return await job.wait_for_event("answer", TypedEvent("answer", types[job.payload]), job.payload)

    strict, mended = await start(node, handler, "strict"), await node.schedule("handler", "mended")
    for payload in (1, 2, "yes"):
        for key in types:
            await node.publish("answer", key, payload)
    await error_of(mended)
    types["mended"] = int
    assert await mended.retry()
    assert await mended.result(PATIENCE) == 1
    for _ in range(2):
        assert (await error_of(strict)).type == "SerializationError"
        assert await strict.retry()
    assert await strict.result(PATIENCE) == "yes"
