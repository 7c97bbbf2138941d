"""Steps that raise, hang, postpone or are cut short."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from bikesched import Retry, StepFailed, current_step
from tests.steps.helpers import PATIENCE, declare, error_of, note, refuse, result_of, start, task_group
from tests.support.nodes import QUICK, reaches


async def test_a_step_is_retried_under_one_key_with_no_attempt_of_the_job(node):
    seen = []

    async def flaky():
        seen.append((current_step().attempt, current_step().key))
        if len(seen) < 3:
            raise OSError

    async def handler(job):
        await job.step("flaky", flaky)
        return [job.attempt, await job.step("other", lambda: current_step().key)]

    attempt, other_key = await result_of(node, handler)
    assert seen == [(n, seen[0][1]) for n in (1, 2, 3)]
    assert attempt == 1
    assert other_key != seen[0][1]


async def test_the_job_is_released_between_attempts(node):
    async def handler(job):
        await job.step("divide", divmod, 1, 0, retry=Retry(delay=600))

    info = await reaches(await start(node, handler), "waiting")
    assert info.steps[0].error.type == "ZeroDivisionError"
    assert info.run_at > datetime.now(UTC) + timedelta(seconds=400)


@pytest.mark.parametrize("raised", [OSError, asyncio.CancelledError, SystemExit])
async def test_a_spent_step_raises_the_same_on_each_replay(node, raised):
    calls, errors = [], []

    async def broken():
        calls.append(1)
        raise raised("down")

    async def handler(job):
        try:
            await job.step("broken", broken)
        except StepFailed as failure:
            errors.append(failure.error)
        await job.sleep("pause", 0.05)

    await result_of(node, handler)
    assert len(calls) == QUICK.attempts
    assert errors == [errors[0]] * 2
    assert (errors[0].type, errors[0].message) == (raised.__name__, "down")


async def test_uncaught_failures_are_final_also_in_a_group(node):
    async def step(job):
        await task_group(lambda: job.step("x", refuse))

    async def wait(job):
        await task_group(lambda: job.wait_for_event("x", "never", 1, timeout=0))

    async def plain(job):
        await task_group(refuse)

    for handler, kind in [(step, "StepFailed"), (wait, "WaitTimeout"), (plain, "PermanentError")]:
        handle = await start(node, handler)
        assert (await error_of(handle)).type == kind
        assert (await handle.info()).attempt == 1


async def test_a_fallback_gives_the_result_once_the_step_has_timed_out_for_good(node):
    errors = []

    async def handler(job):
        quote = await job.step("quote", asyncio.sleep, 600, timeout=0.01, fallback=lambda e: errors.append(e) or 7)
        await job.sleep("pause", 0.05)
        return quote

    assert await result_of(node, handler) == 7
    assert [str(error) for error in errors] == ["TimeoutError: step 'quote' passed its timeout of 0.01 s"]


async def test_a_fallback_that_raises_fails_the_step(node):
    async def handler(job):
        await job.step("quote", refuse, fallback=lambda error: refuse("nor this"))

    assert "nor this" in (await error_of(await start(node, handler))).message


async def test_postponing_uses_no_attempt(node):
    attempts = []

    async def handler(job):
        async def limited():
            attempts.append((job.attempt, current_step().attempt))
            match len(attempts):
                case 1:
                    await job.postpone(timedelta(milliseconds=10))
                case 2:
                    await job.postpone(until=datetime.now(UTC))
                case 3:
                    await job.postpone(-1)

        await job.step("limited", limited, retry=Retry(attempts=1))

    await result_of(node, handler)
    assert attempts == [(1, 1)] * 4


async def test_a_stopping_node_spends_no_attempt_even_if_the_step_makes_an_error_of_it(make_node):
    began = asyncio.Event()

    async def request():
        if not began.is_set():
            began.set()
            try:
                await asyncio.sleep(600)
            except asyncio.CancelledError:
                raise ConnectionError("request aborted") from None
        return current_step().attempt

    async def handler(job):
        return await job.step("request", request, retry=Retry(attempts=1))

    first, second = make_node(shutdown_timeout=0.05), make_node()
    await first.start()
    handle = await start(first, handler)
    await began.wait()
    await first.stop()
    declare(second, handler)
    await second.start()
    assert await second.job(handle.id).result(PATIENCE) == 1


async def test_a_lost_answer_repeats_nothing(make_node, proxy, db):
    calls = []

    async def child(job):
        pass

    async def handler(job):
        proxy.drop_next_answer(b"the-step")
        await job.step("the-step", note, calls, 1)
        proxy.drop_next_answer(b"COMMIT")
        await job.publish("the-event", "e", 1)
        proxy.drop_next_answer(b"COMMIT")
        await job.spawn("the-child", "child")

    node = make_node(proxy.dsn)
    declare(node, child)
    await node.start()
    await result_of(node, handler)
    assert (calls, proxy.answers_dropped) == ([1], 3)
    assert await db.fetchval("SELECT count(*) FROM bikesched_events") == 1
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE name = 'child'") == 1
