"""Branches go the same way on a replay as they did at first."""

import asyncio
from functools import partial

import anyio
import pytest

from bikesched import StepFailed
from bikesched._store.session import Session
from tests.steps.helpers import PATIENCE, SIDE_BY_SIDE, anyio_group, note, refuse, result_of, start, task_group
from tests.support.nodes import reaches


@pytest.mark.parametrize("side_by_side", SIDE_BY_SIDE)
async def test_outcomes_come_in_the_order_in_which_they_first_came(node, side_by_side):
    runs = []

    async def handler(job):
        order, done = [], {name: asyncio.Event() for name in "abc"}

        async def branch(name, after):
            await job.step(name, done[after].wait if after else int)
            order.append(name)
            done[name].set()

        await side_by_side(partial(branch, "a", "b"), partial(branch, "b", "c"), partial(branch, "c", None))
        runs.append(order)
        await job.sleep("replay", 0.2)

    await result_of(node, handler)
    assert runs == [["c", "b", "a"]] * 2


@pytest.mark.parametrize("group", [task_group, anyio_group])
async def test_a_branch_that_a_failure_cancelled_gets_no_further(node, group):
    log, failed = [], asyncio.Event()

    async def handler(job):
        async def flight():
            await job.step("reserve", failed.wait, compensate=log.append)
            await job.step("pay", note, log, "paid", compensate=log.append)

        try:
            await group(flight, partial(job.step, "hotel", refuse))
        except* StepFailed:
            failed.set()
        await job.sleep("replay", 0.3)

    await result_of(node, handler)
    assert log == []


async def test_a_race_has_the_same_winner(node):
    winners = []

    async def handler(job):
        slow = asyncio.create_task(job.sleep("slow", 0.5), name="slow")
        quick = asyncio.create_task(job.step("quick", int), name="quick")
        done, _ = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
        winners.append([task.get_name() for task in done])
        await slow
        await job.sleep("replay", 0.1)

    await result_of(node, handler)
    assert winners == [["quick"]] * len(winners)
    assert len(winners) > 1


async def test_steps_that_commit_together_have_the_same_winner(node):
    winners = []

    async def handler(job):
        async def quote(name):
            nonlocal winner
            winner = await job.step(name, note, [], name)
            group.cancel_scope.cancel()

        winner = None
        async with anyio.create_task_group() as group:
            for name in "ab":
                group.start_soon(quote, name)
        winners.append(winner)
        await job.sleep("replay", 0.2)

    await result_of(node, handler)
    assert winners == winners[:1] * 2


async def test_an_answer_that_was_overtaken_stays_second(node, monkeypatch):
    runs, committed, overtaken, call = [], asyncio.Event(), asyncio.Event(), Session.call

    async def hold_the_first_answer(session, function, *arguments):
        rows = await call(session, function, *arguments)
        if function == "record_steps" and not committed.is_set():
            committed.set()
            await overtaken.wait()
        return rows

    async def handler(job):
        async def branch(name, fn):
            await job.step(name, fn)
            order.append(name)
            overtaken.set()

        runs.append(order := [])
        await asyncio.gather(branch("early", int), branch("late", committed.wait))
        await job.sleep("replay", 0.2)

    monkeypatch.setattr(Session, "call", hold_the_first_answer)
    await result_of(node, handler)
    assert runs == [["late", "early"]] * 2


async def test_the_handlers_own_task_does_not_get_ahead_of_a_branch(node):
    runs = []

    async def handler(job):
        async def branch():
            order.append(await job.step("quick", str, "branch"))

        runs.append(order := [])
        async with asyncio.TaskGroup() as group:
            group.create_task(branch())
            order.append(await job.wait_for_event("slow", "go", 1))
        await job.sleep("replay", 0.2)

    handle = await start(node, handler)
    await reaches(handle, "waiting")
    await node.publish("go", 1, "own")
    await handle.result(PATIENCE)
    assert runs == [["branch"], ["branch", "own"], ["branch", "own"]]


async def test_steps_with_no_branch_beside_them_cost_no_second_write(node, db):
    async def handler(job):
        await job.step("before", int)
        await asyncio.gather(job.step("a", int), job.step("b", int))
        await job.step("after", int)
        await job.sleep("replay", 0.2)

    await result_of(node, handler)
    assert await db.fetchval("SELECT array_agg(name ORDER BY name) FROM bikesched_steps WHERE wave > 0") == ["a", "b"]
