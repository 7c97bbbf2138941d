"""What runs after a job has failed and been undone."""

import asyncio

import pytest

from bikesched import Job, Retry, TypedJob, current_step
from tests.steps.helpers import declare, error_of, note, refuse, start
from tests.support.nodes import reaches
from tests.support.waiting import until


async def test_it_runs_after_the_compensations_with_steps_and_waits_of_its_own(node):
    log = []

    async def handler(job):
        await job.step("a", note, log, "do", compensate=lambda _: note(log, "undo"))
        await refuse("sold out")

    @node.on_failure(order := declare(node, handler))
    async def dead_letter(job, error):
        await job.step("a", note, log, f"{job.payload}: {error.message}")
        await job.sleep("pause", 0.05)
        await job.step("b", note, log, "done")

    assert (await error_of(await node.schedule(order, 7))).message == "sold out"
    assert log == ["do", "undo", "7: sold out", "done"]


async def test_the_general_one_serves_jobs_with_none_of_their_own_and_no_cancelled_job(node):
    log = []

    async def typed(job: Job[int]):
        await job.cancel()

    async def special(job):
        await refuse()

    @node.on_failure()
    async def general(job, error):
        log.append((job.name, job.payload, error.type))

    @node.on_failure(declare(node, special))
    async def own(job, error):
        log.append("own")

    await reaches(await start(node, typed, 1), "cancelled")
    await error_of(await node.schedule("special"))
    await error_of(await node.schedule(TypedJob("typed", str), "no number"))
    assert log == ["own", ("typed", "no number", "SerializationError")]


async def test_one_that_raises_or_hangs_is_retried_and_the_job_still_ends_with_its_own_error(node):
    calls = []

    async def handler(job):
        await refuse("the cause")

    @node.on_failure()
    async def broken(job, error):
        calls.append(1)
        await asyncio.sleep(600 if len(calls) == 1 else 0)
        raise OSError

    assert (await error_of(await start(node, handler, run_timeout=0.5))).message == "the cause"
    assert len(calls) == 3


@pytest.mark.parametrize(("own", "expected"), [(None, [1, 2, 3]), (Retry(attempts=1), [1])])
async def test_its_steps_are_retried_though_the_job_has_one_attempt(node, own, expected):
    attempts = []

    async def handler(job):
        raise OSError

    async def file_letter():
        attempts.append(current_step().attempt)
        raise ConnectionError

    @node.on_failure()
    async def dead_letter(job, error):
        assert job.max_attempts == 1
        await job.step("file", file_letter, retry=own)

    await error_of(await node.schedule(declare(node, handler), attempts=1))
    assert attempts == expected


async def test_after_a_manual_retry_it_has_new_keys_and_new_children(node):
    seen = []

    async def handler(job):
        await refuse()

    async def alert(job):
        return str(job.id)

    @node.on_failure(declare(node, handler))
    async def dead_letter(job, error):
        key = await job.step("key", lambda: current_step().key)
        seen.extend([key, await job.call("alert", "alert")])

    declare(node, alert)
    handle = await node.schedule("handler")
    for _ in range(2):
        await error_of(handle)
        await handle.retry()
    await error_of(handle)
    assert len(set(seen)) == len(seen) == 6


async def test_its_children_take_turns_and_time_out_like_any_others(node, db):
    results = []

    @node.handler("child")
    async def child(job):
        await job.sleep("pause", job.payload)
        return job.payload

    async def handler(job):
        await job.spawn("cancelled with its parent", child, 600)
        await refuse()

    @node.on_failure(order := declare(node, handler))
    async def notify(job, error):
        results.append(await job.map("all", child, [0, 0.01, 0], parallelism=1))
        await job.call("slow", child, 600, timeout=0.05)

    await error_of(await node.schedule(order))
    assert results[-1] == [0, 0.01, 0]
    await until(lambda: db.fetchval("SELECT bool_and(ended_at IS NOT NULL) FROM bikesched_jobs"))
