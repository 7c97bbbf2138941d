"""Steps that do not stop at their timeout: threads, and functions that ignore their cancellation."""

import asyncio
import threading
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from tests.steps.helpers import PATIENCE, error_of, result_of, start
from tests.support.nodes import QUICK, reaches
from tests.support.waiting import until

ONCE = replace(QUICK, attempts=1)


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


async def test_a_result_counts_if_the_thread_gives_it_within_twice_the_timeout(node):
    async def handler(job):
        return await job.step("slow", lambda: time.sleep(1.05) or "late", timeout=1, retry=ONCE)

    assert await result_of(node, handler) == "late"


async def test_an_abandoned_thread_is_reported_and_has_no_second_copy(node, release):
    copies = []

    async def handler(job):
        await job.step(
            "slow", lambda: copies.append(1) or release.wait(), timeout=0.2, retry=replace(QUICK, attempts=5)
        )

    handle = await start(node, handler)
    assert "passed its timeout" in (await error_of(handle)).message
    assert (copies, (await handle.info()).steps[0].attempts) == ([1], 5)
    health = await node.health()
    assert health.ok
    assert health.reasons == (f"1 abandoned thread still running, the oldest in step 'slow' of job {handle.id}",)
    release.set()

    async def all_is_well():
        return not (await node.health()).reasons

    await until(all_is_well)


@pytest.mark.parametrize("option", ["compensate", "abort"])
async def test_a_thread_that_returns_long_after_its_timeout_is_undone_only_then(node, release, option):
    booked = set()

    def book():
        release.wait()
        booked.add("room")

    async def handler(job):
        await job.step("book", book, timeout=0.2, retry=ONCE, **{option: lambda _: booked.remove("room")})

    await reaches(handle := await start(node, handler), "compensation_failed")
    release.set()
    await until(lambda: booked)
    await handle.retry()
    await reaches(handle, "failed")
    assert not booked


@pytest.mark.parametrize("kind", ["step", "transaction"])
async def test_a_step_that_retries_on_cancellation_is_abandoned(node, monkeypatch, caplog, kind):
    monkeypatch.setattr("bikesched._run.steps.timed_call.GRACE", 0.1)
    may_end, arguments = asyncio.Event(), []

    async def stubborn(*connection):
        arguments.append(connection)
        while len(arguments) == 1 and not may_end.is_set():
            with suppress(asyncio.CancelledError):
                await may_end.wait()
        return len(arguments)

    async def handler(job):
        return await getattr(job, kind)("stubborn", stubborn, timeout=0.2)

    assert await (await start(node, handler)).result(PATIENCE) == 2
    assert "ignores its cancellation, and is abandoned" in caplog.text
    assert all(connection.is_closed() for connection in arguments[0])
    may_end.set()
