"""A wait releases the job, whatever the handler has wrapped around it."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from bikesched import Suspended
from tests.steps.helpers import PATIENCE, anyio_group, declare, gather_exceptions, note, result_of, start, task_group
from tests.support.nodes import reaches


async def except_exception(wait, after):
    with suppress(Exception):
        await wait()
    await after()


async def except_everything(wait, after):
    with suppress(BaseException):
        await wait()
    await after()


async def swallowed_and_returned(wait, after):
    try:
        await wait()
    except BaseException:
        return
    await after()


async def swallowed_in_a_loop(wait, after):
    while True:
        with suppress(BaseException):
            await wait()
            break
    await after()


async def turned_into_an_error(wait, after):
    try:
        await wait()
    except Suspended as signal:
        raise ValueError from signal
    await after()


async def in_finally(wait, after):
    try:
        await wait()
    finally:
        await after()


async def in_a_shield(wait, after):
    with anyio.CancelScope(shield=True):
        await asyncio.shield(wait())
    await after()


def under(side_by_side):
    async def wrapping(wait, after):
        await side_by_side(wait)
        await after()

    return wrapping


WRAPPINGS = [
    except_exception,
    except_everything,
    swallowed_and_returned,
    swallowed_in_a_loop,
    turned_into_an_error,
    in_finally,
    in_a_shield,
    *map(under, [task_group, anyio_group, gather_exceptions]),
]


async def test_it_suspends_and_nothing_after_it_runs_early(node):
    ran = []

    async def handler(job):
        await WRAPPINGS[job.payload](
            lambda: job.wait_for_event("wait", "go", 1), lambda: job.step("after", note, ran, job.payload)
        )
        return job.attempt

    handles = await node.schedule_many(declare(node, handler), range(len(WRAPPINGS)))
    for handle in handles:
        await reaches(handle, "waiting")
    assert ran == []
    await node.publish("go", 1)
    assert [await handle.result(PATIENCE) for handle in handles] == [1] * len(WRAPPINGS)
    assert sorted(ran) == list(range(len(WRAPPINGS)))


async def test_a_waiting_job_holds_no_slot_and_its_finally_blocks_have_run(make_node):
    signals = []

    async def handler(job):
        try:
            await job.sleep("long", timedelta(days=30))
        except Suspended as signal:
            signals.append(signal)
            raise

    node = make_node(slots=1)
    await node.start()
    for handle in await node.schedule_many(declare(node, handler), [None] * 5):
        await reaches(handle, "waiting")
    assert len(signals) == 5
    assert not isinstance(signals[0], Exception)


async def test_a_deadline_is_fixed_when_first_reached(node):
    async def handler(job):
        await asyncio.gather(job.sleep("long", 600), job.wait_for_event("poke", "poke", 1))

    handle = await start(node, handler)
    before = await reaches(handle, "waiting")
    await node.publish("poke", 1)
    async for after in handle.watch():
        if after.state == "waiting" and after.started_at > before.started_at:
            break
    assert after.run_at == before.run_at


@pytest.mark.parametrize(
    "sleep",
    [
        lambda job, end: job.sleep("x", end),
        lambda job, end: job.sleep("x", until=end),
        lambda job, end: job.sleep("x", duration=end - datetime.now(UTC)),  # negative on the replay
    ],
    ids=["moment", "until", "time left"],
)
async def test_a_sleep_never_ends_early(node, sleep):
    async def handler(job):
        end = await job.now("start") + timedelta(seconds=0.2)
        await sleep(job, end)
        return await job.now("end") >= end

    assert await result_of(node, handler)
