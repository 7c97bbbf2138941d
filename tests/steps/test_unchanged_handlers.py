"""A handler that has not changed is never held, however its runs end and whatever it does between its steps."""

import asyncio
import contextlib

import pytest

from bikesched import PermanentError, StepFailed, WaitTimeout
from bikesched._run import outside_steps
from tests.steps.deploys import Interruption, version
from tests.steps.helpers import SIDE_BY_SIDE, error_of, refuse, result_of, start
from tests.support.nodes import reaches


async def io():
    await asyncio.sleep(0.1)


async def race(*branches):
    tasks = [asyncio.ensure_future(branch) for branch in branches]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


async def race_whose_loser_does_io_first(job, runs):
    async def slow():
        await io()
        await job.wait_for_event("never", "never", "key")

    await race(job.sleep("winner", 5), slow())


async def step_that_a_sibling_cancels(job, runs):
    await race(job.step("loser", asyncio.sleep, 600), job.step("winner", io))


async def step_that_a_timeout_cancels(job, runs):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.1):
            await job.step("slow", asyncio.sleep, 600)


async def caught_failures(job, runs):
    with contextlib.suppress(StepFailed):
        await job.step("declined", refuse)
    with contextlib.suppress(WaitTimeout):
        await job.wait_for_event("silence", "never", "key", timeout=5)


async def failed_attempt_with_clean_up(job, runs):
    await job.sleep("first", 5)
    try:
        if job.attempt == 1:
            raise OSError
        await job.step("work", int)
    finally:
        await job.step("clean-up", int)


async def failed_attempt_that_waits_first(job, runs):
    try:
        if job.attempt == 1:
            raise OSError
    except OSError:
        await job.sleep("cool-off", 5)
        raise


async def failure_before_the_mark(job, runs):
    if runs == 2:
        raise OSError
    await job.sleep("first", 5)


async def postponement_after_a_notice(job, runs):
    if runs == 1:
        await job.step("notice", int)
        await job.postpone(5)
    await job.step("work", int)


async def branches_behind_a_semaphore(job, runs):
    semaphore = asyncio.Semaphore(2)

    async def branch(n):
        async with semaphore:
            await io()
            await job.sleep(f"pause-{n}", n + 1)

    await asyncio.gather(*map(branch, range(3)))


async def branch_that_awaits_a_future_of_its_sibling(job, runs):
    future = asyncio.get_running_loop().create_future()

    async def waits():
        future.set_result(await job.sleep("pause", 5))

    async def follows():
        await future

    await asyncio.gather(waits(), follows())


@pytest.mark.parametrize(
    "beginning",
    [
        branch_that_awaits_a_future_of_its_sibling,
        race_whose_loser_does_io_first,
        step_that_a_sibling_cancels,
        step_that_a_timeout_cancels,
        caught_failures,
        failed_attempt_with_clean_up,
        failed_attempt_that_waits_first,
        failure_before_the_mark,
        postponement_after_a_notice,
        branches_behind_a_semaphore,
    ],
)
async def test_it_is_never_held(bikesched_harness, beginning):
    runs = []

    async def handler(job):
        runs.append(job.id)
        await beginning(job, len(runs))
        await job.sleep("later", 5)
        await job.step("last", int)

    harness = await bikesched_harness(app := version(handler))
    handle = await app.schedule("job")
    await harness.advance(100)
    assert (await handle.info()).state == "succeeded"
    assert "is held" not in harness.report()


async def test_a_step_that_a_hand_back_cut_short_runs_again_beside_the_recorded_ones(bikesched_harness):
    interruption, recorded = Interruption(), asyncio.Event()

    async def handler(job):
        async def other():
            await io()
            await job.step("other", int)
            recorded.set()

        await asyncio.gather(job.step("slow", interruption.hang_once), other())

    harness = await bikesched_harness(app := version(handler))
    handle = await app.schedule("job")
    await recorded.wait()
    await harness.deploy(version(handler))
    assert (await handle.info()).state == "succeeded"


async def test_a_final_failure_beyond_the_mark_fails_the_job(node):
    async def handler(job):
        await job.sleep("wait", 0.05)
        raise PermanentError("no")

    assert (await error_of(await start(node, handler))).message == "no"


async def in_a_group_body(waits, publishes):
    async with asyncio.TaskGroup() as group:
        group.create_task(publishes())
        await waits()


async def in_the_handler_itself(waits, publishes):
    task = asyncio.create_task(waits())
    await publishes()
    await task


@pytest.mark.parametrize("side_by_side", [*SIDE_BY_SIDE, in_a_group_body, in_the_handler_itself])
async def test_a_branch_may_do_io_outside_a_step_while_another_waits(node, side_by_side):
    async def handler(job):
        async def publishes():
            await asyncio.sleep(0.2)
            await job.publish("tell", "ready", "key")

        await side_by_side(lambda: job.wait_for_event("hear", "ready", "key"), publishes)
        return "heard"

    assert await result_of(node, handler) == "heard"


async def test_a_task_that_waits_for_a_branch_inside_an_async_generator_lets_the_job_wait(node):
    async def drain(queue):
        yield await queue.get()

    async def piped(job):
        queue = asyncio.Queue()

        async def produce():
            queue.put_nowait(await job.wait_for_event("go", "go", job.id))

        producer = asyncio.create_task(produce())
        return [await anext(drain(queue), None), await producer]

    handle = await start(node, piped)
    await reaches(handle, "waiting")
    await node.publish("go", handle.id, 1)
    assert await handle.result() == [1, None]


async def test_io_that_keeps_a_waiting_job_in_its_slot_fails_it_and_names_the_line(node, monkeypatch):
    monkeypatch.setattr(outside_steps, "JOINED_TIMEOUT", 0.1)

    async def endless():
        await asyncio.sleep(600)

    async def handler(job):
        await asyncio.gather(job.wait_for_event("hear", "ready", "key"), endless())

    error = await error_of(await start(node, handler))
    assert error.message.startswith(f"{__file__}:{endless.__code__.co_firstlineno + 1} has awaited")


async def test_a_background_task_does_not_keep_a_job_from_waiting(bikesched_harness, monkeypatch, caplog):
    monkeypatch.setattr(outside_steps, "BACKGROUND_TIMEOUT", 0.05)

    async def handler(job):
        heartbeat = asyncio.create_task(asyncio.sleep(600))
        try:
            await job.sleep("wait", 5)
        finally:
            heartbeat.cancel()

    harness = await bikesched_harness(app := version(handler))
    handle = await app.schedule("job")
    await harness.advance(5)
    assert (await handle.info()).state == "succeeded"
    assert "awaits something outside a step" in caplog.text
