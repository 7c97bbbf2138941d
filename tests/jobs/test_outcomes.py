"""How a run ends: retries, errors, timeouts, cancels and postponing."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from bikesched import Job, JobCancelled, PermanentError, Retry
from tests.steps.helpers import error_of
from tests.support.nodes import ONCE, QUICK, reaches
from tests.support.waiting import until


async def test_a_job_is_retried_until_it_succeeds_or_its_attempts_are_spent(node):
    @node.handler("flaky", retry=QUICK)
    async def flaky(job: Job[int]) -> int:
        if job.attempt < job.payload:
            raise ValueError(f"attempt {job.attempt}")
        return job.attempt

    lucky, unlucky = await node.schedule_many(flaky, [3, 4])
    assert (await lucky.result(20), (await lucky.info()).error) == (3, None)
    error = await error_of(unlucky)
    assert (error.type, error.message) == ("ValueError", "attempt 3")
    assert "in flaky" in error.traceback
    info = await unlucky.info()
    assert (info.state, info.attempt, info.error) == ("failed", 3, error)
    assert await (await node.schedule(flaky, 5, attempts=5)).result(20) == 5


async def test_between_attempts_a_job_is_scheduled_with_a_growing_delay(node):
    @node.handler("failing", retry=Retry(delay=0.01, factor=100_000, max_delay=600, jitter=0))
    async def failing(job):
        raise ValueError

    handle = await node.schedule(failing)

    async def failed_twice():
        return (await handle.info()).attempt == 3

    await until(failed_twice)
    info = await handle.info()
    assert (info.state, info.error.type) == ("scheduled", "ValueError")
    assert 600 <= (info.run_at - info.started_at).total_seconds() < 630


async def test_permanent_errors_and_those_given_up_on_are_not_retried(node):
    @node.handler("refuse", retry=Retry(give_up_on=(LookupError,)))
    async def refuse(job):
        raise {"PermanentError": PermanentError, "KeyError": KeyError}[job.payload]

    for kind in ("PermanentError", "KeyError"):
        handle = await node.schedule(refuse, kind)
        assert ((await error_of(handle)).type, (await handle.info()).attempt) == (kind, 1)


async def test_whatever_a_handler_raises_fails_that_attempt_and_nothing_else(node):
    kinds = [asyncio.CancelledError, SystemExit, KeyboardInterrupt, GeneratorExit, BaseException, MemoryError]
    gate = asyncio.Event()

    @node.handler("bystander")
    async def bystander(job):
        await gate.wait()
        return job.attempt

    @node.handler("raising", retry=QUICK)
    async def raising(job: Job[int]):
        await asyncio.sleep(0)
        raise kinds[job.payload]

    beside = await node.schedule(bystander)
    for kind, handle in zip(kinds, await node.schedule_many(raising, range(len(kinds))), strict=True):
        assert ((await error_of(handle)).type, (await handle.info()).attempt) == (kind.__name__, 3)
    gate.set()
    assert await beside.result(20) == 1


async def test_run_timeout_fails_the_attempt_and_can_be_extended(node):
    @node.handler("slow", retry=QUICK, run_timeout=0.05)
    async def slow(job: Job[bool]) -> int:
        if job.payload:
            job.extend_timeout(timedelta(minutes=1))
        await asyncio.sleep(0.3)
        return job.attempt

    cut, extended = await node.schedule_many(slow, [False, True])
    overridden = await node.schedule(slow, False, run_timeout=60)
    assert "run_timeout" in (await error_of(cut)).message
    assert ((await cut.info()).attempt, await extended.result(20), await overridden.result(20)) == (3, 1, 1)


async def test_cancel_ends_a_scheduled_job_and_is_false_for_an_ended_one(node):
    @node.handler("quick")
    async def quick(job):
        return 1

    later, done = await node.schedule(quick, delay=3600), await node.schedule(quick)
    assert await later.cancel("changed\0 my mind")
    with pytest.raises(JobCancelled, match="my mind"):
        await later.result(20)
    await done.result(20)
    assert (await later.cancel(), await done.cancel(), await done.result()) == (False, False, 1)


async def test_cancel_interrupts_a_handler_on_another_node_and_what_it_returns_does_not_count(node, make_node):
    began = asyncio.Event()

    @node.handler("long")
    async def long(job):
        began.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "finished anyway"

    async with make_node(work=False) as other:
        handle = await other.schedule("long")
        await began.wait()
        assert await handle.cancel()
        with pytest.raises(JobCancelled):
            await handle.result(20)


async def test_in_a_race_with_its_end_a_job_is_cancelled_exactly_if_cancel_said_so(node):
    @node.handler("quick")
    async def quick(job):
        await asyncio.sleep(0.002)

    async def race(n):
        handle = await node.schedule(quick)
        await asyncio.sleep(n / 2000)
        await reaches(handle, "cancelled" if await handle.cancel() else "succeeded")

    await asyncio.gather(*map(race, range(200)))


async def test_handlers_that_ignore_a_cancel_or_their_timeout_lose_their_slots(make_node, caplog):
    node, let_go, began = make_node(slots=2), asyncio.Event(), []

    @node.handler("stubborn", retry=ONCE)
    async def stubborn(job: Job[bool]) -> str:
        began.append(asyncio.current_task())
        while job.payload and not let_go.is_set():
            with suppress(asyncio.CancelledError):
                await let_go.wait()
        return "done"

    await node.start()
    cancelled, timed_out = await node.schedule(stubborn, True), await node.schedule(stubborn, True, run_timeout=0.1)
    await until(lambda: len(began) == 2)
    await cancelled.cancel()
    assert await (await node.schedule(stubborn, False)).result(20) == "done"
    await reaches(cancelled, "cancelled")
    assert "run_timeout" in (await error_of(timed_out)).message
    assert "ignores its cancellation" in caplog.text
    let_go.set()
    await asyncio.wait(began)
    assert [(await handle.info()).state for handle in (cancelled, timed_out)] == ["cancelled", "failed"]


async def test_a_handler_can_postpone_or_cancel_its_own_job(node):
    runs, next_century = [], datetime(2100, 1, 1, tzinfo=UTC)

    @node.handler("hesitant", retry=ONCE)
    async def hesitant(job: Job[str]) -> None:
        if job.payload == "cancel":
            await job.cancel("not needed")
        runs.append(job.attempt)
        await job.postpone(0.01 if len(runs) < 3 else next_century)

    postponed, cancelled = await node.schedule_many(hesitant, ["postpone", "cancel"])
    with pytest.raises(JobCancelled, match="not needed"):
        await cancelled.result(20)
    await until(lambda: len(runs) == 3)
    info = await reaches(postponed, "scheduled")
    assert (runs, info.run_at, info.error) == ([1, 1, 1], next_century, None)


async def test_a_cancel_whose_notification_comes_late_spares_the_retry(node, db):
    runs, proceed, heard = asyncio.Queue(), asyncio.Event(), asyncio.Queue()

    @node.handler("slow")
    async def slow(job):
        runs.put_nowait(job.id)
        await proceed.wait()

    node.handler("other")(lambda job: None)
    await db.add_listener(channel := await db.fetchval("SELECT bikesched_channel()"), lambda *n: heard.put_nowait(n[3]))
    handle = await node.schedule("slow")
    await runs.get()
    await handle.cancel()
    await reaches(handle, "cancelled")
    await handle.retry()
    await runs.get()
    while not (message := await heard.get()).startswith("cancel"):
        pass
    await db.execute("SELECT pg_notify($1, $2)", channel, message)
    await node.job(await db.fetchval("SELECT bikesched_schedule('other')")).result(10)  # announced after that message
    proceed.set()
    await handle.result(10)
