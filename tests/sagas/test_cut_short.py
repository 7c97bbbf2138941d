"""A compensable step whose end was never recorded may still have had its effect."""

import asyncio

import pytest

from bikesched import current_step
from tests.steps.helpers import declare, note, start
from tests.support.nodes import reaches
from tests.support.waiting import until


async def test_it_is_finished_under_its_key_and_undone_after_a_kill_and_a_503(dsn, spawn, make_node, db):
    first = spawn("tests.sagas.crashing", dsn, "charge")
    await first.wait_for_output("stuck", 60)
    first.kill()
    async with make_node(work=False) as client:
        handle = client.job(await db.fetchval("SELECT id FROM bikesched_jobs"))
        assert await handle.cancel()
        second = spawn("tests.sagas.crashing", dsn)
        await second.wait_for_output("undoing a", 60)
        await reaches(handle, "cancelled")
    [key] = [line.split()[1] for line in first.output.splitlines() if line.startswith("charged")]
    told = [line.split()[:2] for line in second.output.splitlines() if line.startswith(("charged", "undoing", "ran"))]
    assert told == [["charged", key], ["charged", key], ["undoing", key], ["undoing", "a"]]


async def test_one_that_cannot_be_finished_is_reported_and_a_retry_mends_that(make_node):
    log, began, deployed = [], asyncio.Event(), False

    async def charge():
        log.append(current_step().attempt)
        if not began.is_set():
            began.set()
            await asyncio.Event().wait()

    async def handler(job):
        if deployed:
            await job.step("quote", int)
        await job.step("charge", charge, compensate=lambda _: note(log, "refund"))

    async with make_node(shutdown_timeout=0.1) as stopping:
        job_id = (await start(stopping, handler)).id
        await began.wait()
    deployed = True
    async with make_node() as node:
        await (handle := node.job(job_id)).cancel()
        declare(node, handler)
        assert "it stops at step 'quote'" in (await reaches(handle, "compensation_failed")).error.message
        deployed = False
        assert await handle.retry()
        await reaches(handle, "cancelled")
    assert log == [1, 1, "refund"]


@pytest.mark.parametrize("leave", ["postpone", "cancel"])
async def test_one_that_left_by_itself_is_not_run_again(node, leave):
    log = []

    async def handler(job):
        async def charge():
            log.append("tried")
            await (job.postpone(600) if leave == "postpone" else job.cancel())

        await job.step("charge", charge, compensate=log.append)

    handle = await start(node, handler)
    if leave == "postpone":
        await until(lambda: log)
        await reaches(handle, "scheduled")
        await handle.cancel()
    await reaches(handle, "cancelled")
    assert log == ["tried"]
