"""Branches go the same way on a replay as they did at first."""

import asyncio
from functools import partial

import pytest

from bikesched import StepFailed
from tests.steps.helpers import SIDE_BY_SIDE, anyio_group, note, refuse, result_of, task_group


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
