"""Completed steps are undone, last first."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

from bikesched import JobCancelled, PermanentError, Retry, WaitTimeout, current_step
from tests.steps.helpers import PATIENCE, SIDE_BY_SIDE, declare, error_of, note, refuse, start, task_group
from tests.support.nodes import reaches
from tests.support.waiting import until


@pytest.fixture
def undone():
    return []


@pytest.fixture
def book(undone):
    """A step that can be undone."""
    return lambda job, name: job.step(name, note, [], name, compensate=partial(note, undone))


async def test_only_a_failure_for_good_undoes_and_only_what_was_completed(node, book, undone):
    async def handler(job):
        await book(job, "a")
        await job.step("plain", int)
        await book(job, "b")
        if job.attempt < 3:
            raise OSError
        assert not undone
        await job.step("c", refuse, compensate=undone.append)

    handle = await start(node, handler)
    assert "step 'c'" in (await error_of(handle)).message
    assert undone == ["b", "a"]
    assert (await handle.info()).state == "failed"


@pytest.mark.parametrize(
    ("then", "state"),
    [
        (lambda job: job.step("long", asyncio.sleep, 600), "running"),
        (lambda job: job.sleep("long", 600), "waiting"),
        (lambda job: job.postpone(600), "scheduled"),
    ],
    ids=["running", "sleeping", "postponed"],
)
async def test_a_cancel_undoes_everything(node, book, undone, then, state):
    booked = asyncio.Event()

    async def handler(job):
        await book(job, "a")
        await book(job, "b")
        booked.set()
        await then(job)

    handle = await start(node, handler)
    await booked.wait()
    await reaches(handle, state)
    assert await handle.cancel("changed my mind")
    with pytest.raises(JobCancelled, match="changed my mind"):
        await handle.result(PATIENCE)
    assert undone == ["b", "a"]


async def test_a_cancel_can_leave_the_steps_done(node, book, undone):
    async def handler(job):
        await book(job, "a")
        await job.sleep("long", 600)

    handle = await start(node, handler)
    await reaches(handle, "waiting")
    await handle.cancel(compensate=False)
    await reaches(handle, "cancelled")
    assert undone == []


async def test_steps_before_the_point_of_no_return_stay_done(node, book, undone):
    async def handler(job):
        await book(job, "a")
        await job.drop_compensations("shipped")
        await book(job, "b")
        await job.cancel("by itself")

    assert (await reaches(await start(node, handler), "cancelled")).cancel_reason == "by itself"
    assert undone == ["b"]


@pytest.mark.parametrize("cause", ["cancel", "run_timeout", *SIDE_BY_SIDE])
async def test_a_running_step_finishes_so_that_it_can_be_undone(node, undone, cause):
    began, interrupted = asyncio.Event(), asyncio.Event()

    async def charge():
        began.set()
        await interrupted.wait()
        await asyncio.sleep(0.05)
        return "charge"

    async def fail_meanwhile():
        await began.wait()
        raise PermanentError

    async def handler(job):
        step = partial(job.step, "charge", charge, compensate=undone.append)
        try:
            await (cause(step, partial(job.step, "other", fail_meanwhile)) if callable(cause) else step())
        finally:
            interrupted.set()

    handle = await start(node, handler, retry=Retry(attempts=1), run_timeout=0.3 if cause == "run_timeout" else None)
    await began.wait()
    if cause == "cancel":
        await handle.cancel()
    await reaches(handle, "cancelled" if cause == "cancel" else "failed")
    assert undone == ["charge"]


@pytest.mark.parametrize("side_by_side", SIDE_BY_SIDE)
async def test_a_branch_that_raises_at_once_on_a_replay_hides_no_step_of_another(node, book, undone, side_by_side):
    booked = asyncio.Event()

    async def handler(job):
        async def check():
            await job.step("check", booked.wait)
            raise PermanentError

        async def nested():
            for name in "ab":
                await side_by_side(partial(side_by_side, partial(book, job, name)))
            booked.set()

        await side_by_side(check, nested)

    await reaches(await start(node, handler), "failed")
    assert undone == ["b", "a"]


async def test_a_step_behind_a_caught_failure_is_found_though_a_fatal_one_was_recorded_first(node, book, undone):
    async def handler(job):
        async def patient():
            with suppress(WaitTimeout):
                await job.wait_for_event("answer", "never", 1, timeout=0)
            await book(job, "a")

        await task_group(partial(job.wait_for_event, "fatal", "never", 2, timeout=1), patient)

    await reaches(await start(node, handler), "failed")
    assert undone == ["a"]


async def test_a_step_whose_result_cannot_be_stored_is_undone_too(node, book, undone):
    receipt = object()

    async def handler(job):
        await book(job, "a")
        await job.step("b", lambda: receipt, compensate=undone.append if job.payload else lambda _: refuse())

    handle = await start(node, handler, True)
    assert "step 'b'" in (await error_of(handle)).message
    assert (undone, (await handle.info()).state) == ([receipt, "a"], "failed")
    await reaches(await node.schedule("handler", False), "compensation_failed")
    assert undone[2:] == ["a"]


async def test_a_compensation_is_retried_under_its_own_key_and_a_cancel_does_not_stop_it(node):
    keys, may_end = [], asyncio.Event()

    async def undo(key):
        keys.append(current_step().key)
        assert key not in keys
        if len(keys) < 3:
            raise OSError
        await may_end.wait()

    async def handler(job):
        await job.step("a", lambda: current_step().key, compensate=undo, retry=Retry(attempts=1, delay=0.01))
        await refuse()

    handle = await start(node, handler)
    await until(lambda: len(keys) == 3)
    assert (await handle.info()).compensating
    await handle.cancel()
    may_end.set()
    assert not (await reaches(handle, "failed")).compensating
    assert keys == keys[:1] * 3


async def test_the_others_run_when_one_fails_or_is_out_of_reach(node, book, undone):
    names = ["a", "gone", "b"]

    async def handler(job):
        for name in names:
            await book(job, name)
        await job.step("stubborn", int, compensate=lambda _: refuse("no refunds"))
        await job.sleep("long", 600)

    handle = await start(node, handler)
    await reaches(handle, "waiting")
    names.remove("gone")
    await handle.cancel()
    message = (await reaches(handle, "compensation_failed")).error.message
    assert undone == ["b", "a"]
    assert "'stubborn': PermanentError: no refunds" in message
    assert "'gone': PermanentError: the handler no longer reaches it" in message


async def test_new_steps_with_no_result_do_not_hide_the_steps_behind_them(node, book, undone):
    deployed = False

    async def audit() -> None:
        undone.append("must not run")

    async def handler(job):
        if deployed:
            await job.step("audit", audit)
            await job.sleep("cool off", 600)
        await book(job, "a")
        await job.sleep("long", 600)

    handle = await start(node, handler)
    await reaches(handle, "waiting")
    deployed = True
    await handle.cancel()
    await reaches(handle, "cancelled")
    assert undone == ["a"]


async def test_undoing_goes_on_after_the_node_is_killed(dsn, spawn):
    def undone(process):
        return [line.split()[1:] for line in process.output.splitlines() if line.startswith("undoing")]

    first = spawn("tests.sagas.crashing", dsn, "saga")
    await first.wait_for_output("stuck", 60)
    first.kill()
    second = spawn("tests.sagas.crashing", dsn)
    await second.wait_for_output("failed: sold out", 60)
    (c, _), interrupted = undone(first)
    repeated, (a, _) = undone(second)
    assert (c, interrupted[0], a) == ("c", "b", "a")
    assert repeated == interrupted
    assert "ran " not in second.output


@pytest.mark.parametrize("compensates", [False, True])
async def test_the_child_of_a_child_that_succeeded_is_stopped_only_by_a_compensation(node, compensates):
    async def grandchild(job):
        await job.sleep("long", 600)

    async def child(job) -> str:
        return str((await job.spawn("grandchild", "grandchild")).id)

    async def stop(job_id):
        await node.job(job_id).cancel()

    async def root(job):
        spawned.append(await job.call("child", "child", compensate=stop if compensates else None))
        await job.cancel()

    spawned = []
    declare(node, grandchild)
    declare(node, child)
    await reaches(await start(node, root), "cancelled")
    await reaches(node.job(spawned[0]), "cancelled" if compensates else "waiting")
