"""A step that bikesched cut short may have had its effect, until it has a result."""

from contextlib import suppress
from dataclasses import replace

import pytest

from bikesched import StepFailed, WrongType
from tests.sagas.provider import unknown_steps
from tests.steps.helpers import declare, error_of, refuse, start
from tests.support.nodes import QUICK, reaches
from tests.support.waiting import until

TIMEOUT = 0.2
ONCE = replace(QUICK, attempts=1)


@pytest.mark.parametrize(
    "script", [["hangs", "503", "503"], ["hangs", "declines"], ["503", "503", "hangs", "503", "hangs"]], ids=" ".join
)
async def test_a_timeout_is_not_forgotten_when_later_attempts_raise(node, provider, script):
    provider.script = script.copy()

    async def handler(job):
        await job.step("charge", provider.charge, compensate=provider.refund, timeout=TIMEOUT)

    await reaches(handle := await start(node, handler), "failed")
    assert (provider.refunds, provider.standing, len(set(provider.keys))) == (["A-0"], set(), 1)
    assert await unknown_steps(handle) == []


async def test_after_three_fresh_attempts_the_job_names_the_step_and_undoes_the_others(node, provider):
    provider.script = ["works", "hangs", "503", "hangs", "503"]

    async def handler(job):
        await job.step("deposit", provider.charge, compensate=provider.refund)
        with suppress(StepFailed):
            await job.step("rest", provider.charge, compensate=provider.refund, timeout=TIMEOUT, retry=ONCE)
        await job.cancel()

    info = await reaches(handle := await start(node, handler), "compensation_failed")
    assert "step 'rest'" in info.error.message
    assert "unknown" in info.error.message
    assert (len(provider.keys), provider.standing, await unknown_steps(handle)) == (5, {"A-1"}, ["rest"])
    await handle.retry()
    await reaches(handle, "cancelled")
    assert not provider.standing


async def test_a_step_that_only_ever_raised_is_not_run_again(node, provider):
    provider.script = ["503"] * 3

    async def handler(job):
        await job.step("charge", provider.charge, compensate=provider.refund, timeout=60)

    await reaches(await start(node, handler), "failed")
    assert (len(provider.keys), provider.charges) == (3, {})


async def test_a_caught_timeout_is_undone_and_so_is_what_the_handler_did_instead(node, provider):
    provider.script = ["hangs"]

    async def handler(job):
        try:
            await job.step("a", provider.charge, "A", compensate=provider.refund, timeout=TIMEOUT, retry=ONCE)
        except StepFailed:
            await job.step("b", provider.charge, "B", compensate=provider.refund)
        await refuse()

    await reaches(await start(node, handler), "failed")
    assert provider.refunds == ["B-1", "A-0"]


@pytest.mark.parametrize(
    ("script", "card", "refunds"),
    [
        (["hangs"], "B", ["B-1", "A-0"]),
        (["hangs"], "A", ["A-0"]),
        (["declines", "hangs"], "B", ["B-0"]),
        (["hangs", "hangs"], "B", ["A-0", "B-1"]),
    ],
    ids=["function", "same result", "fallback", "both"],
)
async def test_a_fallback_hides_no_unknown_outcome(node, provider, script, card, refunds):
    provider.script = script.copy()

    async def fallback(error):
        return await provider.charge(card)

    async def handler(job):
        options = {"compensate": provider.refund, "fallback": fallback, "timeout": TIMEOUT, "retry": ONCE}
        await job.step("charge", provider.charge, **options)
        await refuse()

    await reaches(handle := await start(node, handler), "failed")
    assert (provider.refunds, provider.standing, await unknown_steps(handle)) == (refunds, set(), [])


@pytest.mark.parametrize("script", [["hangs"], ["resets"], ["resets", "declines"]], ids=" ".join)
async def test_abort_undoes_a_step_that_has_no_result_without_running_it_again(node, provider, script):
    provider.script = script.copy()

    async def handler(job):
        await job.step("done", provider.keys.clear, abort=provider.refund)
        await job.step("charge", provider.charge, abort=provider.abort, compensate=refuse, timeout=TIMEOUT)

    await reaches(await start(node, handler, retry=replace(QUICK, attempts=len(script))), "failed")
    assert (provider.refunds, len(provider.keys)) == (["A-0"], len(script))


async def test_a_cancel_interrupts_a_step_that_has_abort(node, provider):
    provider.script = ["hangs"]

    async def handler(job):
        await job.step("charge", provider.charge, abort=provider.abort, compensate=provider.refund)

    handle = await start(node, handler)
    await provider.hanging.wait()
    assert await unknown_steps(handle) == []
    await handle.cancel()
    await reaches(handle, "cancelled")
    assert (provider.refunds, len(provider.keys)) == (["A-0"], 1)


async def test_a_transaction_refuses_abort(node):
    async def handler(job):
        await job.transaction("write", refuse, abort=print)

    error = await error_of(await start(node, handler))
    assert (error.type, "takes no abort=" in error.message) == (WrongType.__name__, True)


async def test_a_job_that_failed_for_killing_its_process_is_undone_too(make_node, provider, db):
    provider.script = ["hangs", "503"]

    async def handler(job):
        await job.step("charge", provider.charge, compensate=provider.refund)

    async with make_node(shutdown_timeout=0.1) as stopping:
        job_id = (await start(stopping, handler)).id
        await provider.hanging.wait()
    await db.execute(
        """UPDATE bikesched_jobs SET ending = 'failed', error = '{"type": "ProcessCrashed", "message": ""}'"""
    )
    async with make_node() as node:
        handle = node.job(job_id)
        assert await unknown_steps(handle) == ["charge"]
        declare(node, handler)
        await reaches(handle, "failed")
    assert (provider.refunds, len(set(provider.keys))) == (["A-0"], 1)


@pytest.mark.parametrize("compensable", [True, False])
async def test_a_timeout_as_version_1_stored_it_is_an_unknown_outcome(node, provider, db, compensable):
    provider.script = ["hangs"]

    async def handler(job):
        with suppress(StepFailed):
            compensate = provider.refund if compensable else None
            await job.step("charge", provider.charge, compensate=compensate, timeout=TIMEOUT, retry=ONCE)
        await job.sleep("long", 600)

    await reaches(handle := await start(node, handler), "waiting")
    await db.execute("UPDATE bikesched_steps SET compensable = NULL, unknown_calls = NULL")
    await handle.cancel()
    await reaches(handle, "cancelled")
    assert (provider.refunds, len(provider.keys)) == ((["A-0"], 2) if compensable else ([], 1))


async def test_run_timeout_ends_a_compensable_step_that_always_hangs(node, provider):
    provider.script = ["hangs"] * 4

    async def handler(job):
        await job.step("charge", provider.charge, compensate=provider.refund)

    handle = await start(node, handler, run_timeout=1, retry=ONCE)
    await reaches(handle, "compensation_failed")
    assert await unknown_steps(handle) == ["charge"]


@pytest.mark.parametrize("no_effect", [False, True])
async def test_an_operator_settles_a_caught_timeout_without_changing_the_handlers_way(node, provider, no_effect):
    provider.script = ["hangs", "works", "declines"]

    async def handler(job):
        try:
            await job.step("a", provider.charge, "A", compensate=provider.refund, timeout=TIMEOUT, retry=ONCE)
        except StepFailed:
            await job.step("b", provider.charge, "B", compensate=provider.refund)
        await refuse()

    await reaches(handle := await start(node, handler), "compensation_failed")
    await (handle.resolve("a", no_effect=True) if no_effect else handle.resolve("a", "A-0"))
    await reaches(handle, "failed")
    assert (provider.refunds, len(provider.keys)) == (["B-1"] if no_effect else ["B-1", "A-0"], 3)
    assert await unknown_steps(handle) == []


@pytest.mark.parametrize("as_child", [False, True], ids=["job", "child"])
@pytest.mark.parametrize("before", ["running", "cancelled", "undoing"])
async def test_a_cancel_without_compensation_ends_a_step_that_hangs(node, db, provider, before, as_child):
    provider.script = ["works", "hangs"]

    async def hangs(job):
        await job.step("deposit", provider.charge, compensate=provider.charge)
        await (job.cancel() if before == "undoing" else job.step("rest", provider.charge, compensate=provider.refund))

    async def parent(job):
        await job.call("child", "hangs")

    declare(node, hangs)
    handle = await (start(node, parent) if as_child else node.schedule("hangs"))
    await provider.hanging.wait()
    if before == "cancelled":
        await handle.cancel()

        async def all_are_cancelled():
            return await db.fetchval("SELECT bool_and(ending IS NOT NULL) FROM bikesched_jobs")

        await until(all_are_cancelled)
    assert await (handle.cancel(compensate=False) if as_child else node.admin.cancel(compensate=False, name="hangs"))
    await reaches(handle, "cancelled")
    assert (provider.refunds, len(provider.keys)) == ([], 2)
