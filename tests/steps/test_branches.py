"""Steps and waits side by side."""

import asyncio
import random
from functools import partial

import anyio
import pytest

from tests.steps.helpers import PATIENCE, SIDE_BY_SIDE, gather_exceptions, note, result_of, start


@pytest.mark.parametrize("side_by_side", [*SIDE_BY_SIDE, gather_exceptions])
async def test_a_wait_neither_loses_nor_repeats_nor_holds_up_the_steps_of_other_branches(node, side_by_side):
    calls = []

    async def slow(name):
        calls.append(name)
        await asyncio.sleep(0.08)

    async def handler(job):
        async def work():
            await side_by_side(partial(side_by_side, partial(job.step, "a", slow, "a")))
            await job.step("b", slow, "b")
            await job.sleep("short", 0.1)
            await job.publish("done", "done", 1)

        await side_by_side(partial(job.wait_for_event, "wait", "done", 1), work)

    await result_of(node, handler)
    assert calls == ["a", "b"]


async def test_a_wait_that_falls_due_goes_on_beside_a_running_step(node):
    woke = asyncio.Event()

    async def handler(job):
        async def sleeper():
            await job.sleep("short", 0.05)
            woke.set()

        await asyncio.gather(job.step("long", woke.wait), sleeper())

    await result_of(node, handler)


async def test_each_branch_gets_its_own_result_in_any_order(node):
    calls, delays = [], random.Random(1)

    async def slow(name):
        await asyncio.sleep(delays.random() / 20)
        return await note(calls, name)

    async def handler(job):
        names = "abc" if job.attempt == 1 else "cab"
        results = await asyncio.gather(*(job.step(name, slow, name) for name in names))
        if job.attempt == 1:
            raise OSError
        return results

    assert await result_of(node, handler) == ["c", "a", "b"]
    assert sorted(calls) == ["a", "b", "c"]


async def test_a_cancel_scope_stops_a_step_and_is_no_failure_of_it(node):
    async def handler(job):
        with anyio.move_on_after(0.02) as scope:
            await job.step("endless", asyncio.sleep, 600)
        return [scope.cancelled_caught, await job.step("next", int, 1)]

    handle = await start(node, handler)
    assert await handle.result(PATIENCE) == [True, 1]
    steps = [(step.name, step.state, step.attempts) for step in (await handle.info()).steps]
    assert steps == [("endless", "due", 0), ("next", "succeeded", 1)]


async def test_a_step_whose_branch_is_cancelled_while_it_is_being_recorded_still_counts(node):
    calls = []

    async def handler(job):
        async def finish_and_be_cancelled():
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            calls.append(job.attempt)

        await asyncio.wait([asyncio.create_task(job.step("x", finish_and_be_cancelled))])
        if job.attempt == 1:
            raise OSError

    await result_of(node, handler)
    assert calls == [1]


async def test_steps_under_gather_survive_a_crash(dsn, spawn):
    process = spawn("tests.sagas.crashing", dsn, "branches")
    await process.wait_for_output("all recorded", 60)
    process.kill()
    successor = spawn("tests.sagas.crashing", dsn)
    await successor.wait_for_output("results: a b c", 60)
    assert "ran " not in successor.output
