"""The replay that finds a job's compensations, and what they can do."""

import asyncio
import time
from contextlib import asynccontextmanager

from bikesched import PermanentError
from tests.steps.helpers import declare, error_of, note, refuse, start
from tests.support.nodes import reaches


async def test_a_client_that_the_handler_opened_is_open_for_the_compensations(node):
    undone = []

    class Client:
        closed = False

        async def undo(self, name):
            if self.closed:
                raise OSError("closed")
            undone.append(name)

    @asynccontextmanager
    async def connect():
        try:
            yield (client := Client())
        finally:
            client.closed = True

    async def handler(job):
        for names in ("ab", "cd"):
            async with connect() as client:
                for name in names:
                    await job.step(name, str, name, compensate=client.undo)
        await refuse()

    await reaches(await start(node, handler), "failed")
    assert undone == list("dcba")


async def test_a_postponement_above_the_steps_does_not_hide_them(node):
    undone, closed = [], False

    async def handler(job):
        if closed:
            await job.postpone(600)
        await job.step("a", str, "a", compensate=undone.append)
        await job.sleep("long", 600)

    handle = await start(node, handler)
    await reaches(handle, "waiting")
    closed = True
    await handle.cancel()
    await reaches(handle, "cancelled")
    assert undone == ["a"]


async def test_a_compensation_can_postpone_itself(node):
    tries = []

    async def handler(job):
        async def undo(_):
            tries.append(time.monotonic())
            if len(tries) == 1:
                await job.postpone(0.3)

        await job.step("a", int, compensate=undo)
        await refuse()

    await reaches(await start(node, handler), "failed")
    assert tries[1] - tries[0] > 0.25


async def test_a_compensation_that_cancels_or_takes_a_step_fails_and_does_not_hang(node):
    async def handler(job):
        await job.step("a", int, compensate=lambda _: job.cancel())
        await job.step("b", int, compensate=lambda _: job.step("inner", int))
        await refuse()

    steps = (await reaches(await start(node, handler), "compensation_failed")).steps
    assert [step.error.type for step in steps if step.kind == "compensation"] == ["UsageError"] * 2


async def test_each_replay_and_the_failure_handler_get_the_payload_as_it_was_sent(node):
    log = []

    async def handler(job):
        while job.payload:
            await job.step(name := job.payload.pop(), str, name, compensate=log.append)
        await refuse()

    @node.on_failure(order := declare(node, handler))
    async def dead_letter(job, error):
        await note(log, job.payload)

    await error_of(await node.schedule(order, ["a", "b"]))
    assert log == ["a", "b", ["a", "b"]]


async def test_the_winner_of_a_race_is_undone(node):
    log = []

    async def handler(job):
        timeout = asyncio.create_task(job.sleep("timeout", 0.3))
        quote = asyncio.create_task(job.step("quote", int))
        done, _ = await asyncio.wait([timeout, quote], return_when=asyncio.FIRST_COMPLETED)
        if timeout in done:
            return await job.step("apologize", str, "sorry")
        await job.step("charge", note, log, "charged", compensate=lambda _: log.append("refunded"))
        await timeout
        raise PermanentError("out of stock")

    handle = await start(node, handler)
    await error_of(handle)
    assert ((await handle.info()).state, log) == ("failed", ["charged", "refunded"])
