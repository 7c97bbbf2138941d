"""A retry by hand refuses where it could repeat an effect or use a void result, and names a way on that works."""

import asyncio
from contextlib import suppress

import pytest

from bikesched import PermanentError, Retry, RetryRefused, StepFailed, WaitTimeout
from tests.sagas.test_reopening import ONCE, retried
from tests.sagas.world import World
from tests.steps.helpers import PATIENCE, declare, error_of, start
from tests.support.nodes import reaches
from tests.support.waiting import until


@pytest.fixture
def world():
    return World()


async def refuses(handle, cause, **options):
    with pytest.raises(RetryRefused, match=cause):
        await handle.retry(**options)


async def only_job(node, name):
    [job] = await node.admin.jobs(name=name)
    return node.job(job.id)


def timeout(world):
    return {"timeout": 0.05 if world.hangs else None, "retry": ONCE}


@pytest.mark.parametrize("how", ["call", "map", "through another child"])
async def test_a_child_that_its_failed_parent_would_not_undo_goes_on_only_with_it(node, world, how):
    async def pay(job):
        return await job.step("charge", world.do)

    async def middle(job):
        return await job.call("child", "pay")

    async def handler(job):
        if how == "map":
            await job.map("child", "pay", [1], compensate=world.undo)
        else:
            await job.call("child", "pay" if how == "call" else "middle", compensate=world.undo)

    world.declines = {"charge"}
    declare(node, pay), declare(node, middle)
    await error_of(handle := await start(node, handler))
    world.mend()
    await refuses(await only_job(node, "pay"), "Retry the parent")
    assert (await node.admin.retry(name="pay")).refused == 1
    await retried(world, handle)
    assert world.ledger == ["charge#1"]


@pytest.mark.parametrize("later", [None, "keep"])
async def test_a_child_without_a_compensation_may_go_on_before_its_parent(node, world, later):
    async def pay(job):
        return await job.step("charge", world.do)

    async def handler(job):
        await job.step("reserve", world.do, compensate=later and world.undo)
        return await job.call("child", "pay")

    world.declines = {"charge"}
    declare(node, pay)
    await error_of(handle := await start(node, handler))
    await retried(world, await only_job(node, "pay"), later=later)
    assert await retried(world, handle, later=later) == "charge#1"


@pytest.mark.parametrize("undoable", [False, True])
async def test_a_child_whose_result_was_taken_is_redone_through_its_parent(node, world, undoable):
    async def pay(job):
        return await job.step("charge", world.do)

    async def handler(job):
        return await job.call("child", "pay", compensate=world.undo if undoable else None)

    declare(node, pay)
    await (handle := await start(node, handler)).result(PATIENCE)
    child = await only_job(node, "pay")
    await refuses(child, "has taken its result", from_step="charge")
    assert bool((await child.preview_retry(from_step="charge", later="keep")).refusal) == undoable
    assert await retried(world, handle, from_step="child") == "charge#2"


@pytest.mark.parametrize("how", ["timeout", "cancel"])
@pytest.mark.parametrize(("later", "result"), [("keep", "capture#1"), ("redo", "capture#2")])
async def test_a_step_that_was_cut_short_may_have_used_a_void_result(node, world, how, later, result):
    async def handler(job):
        intent = await job.step("intent", world.do, compensate=world.undo)
        return await job.step("capture", world.do, intent, **(timeout(world) if how == "timeout" else {}))

    world.hangs = {"capture"}
    handle = await start(node, handler)
    await until(lambda: "capture#1 intent#1" in world.ledger)
    if how == "cancel":
        await handle.cancel()
    await reaches(handle, "cancelled" if how == "cancel" else "failed")
    await refuses(handle, "step 'capture' may have been cut short")
    assert await retried(world, handle, later=later) == result


async def test_a_step_that_is_resolved_as_having_had_no_effect_needs_no_decision(node, world):
    async def capture(intent):
        if intent == "intent#1":
            raise TimeoutError
        return intent

    async def handler(job):
        intent = await job.step("intent", world.do, compensate=world.undo)
        return await job.step("capture", capture, intent, retry=ONCE)

    await error_of(handle := await start(node, handler))
    await refuses(handle, "cut short")
    await handle.resolve("capture", no_effect=True)
    assert await handle.result(PATIENCE) == "intent#2"


async def directly(work):
    await work


async def in_a_branch(work):
    await asyncio.gather(work)


@pytest.mark.parametrize("around_block", [directly, in_a_branch])
@pytest.mark.parametrize("around_step", [directly, in_a_branch])
async def test_work_because_of_the_reopened_failure_needs_a_decision(node, world, around_block, around_step):
    async def ship(job):
        await job.step("pack", world.do)
        try:
            await around_step(job.step("ship", world.do))
        except StepFailed:
            await job.step("alert", world.do)
            raise

    async def handler(job):
        await around_block(ship(job))

    world.declines = {"ship"}
    await error_of(handle := await start(node, handler))
    await refuses(handle, "step 'alert' did work")
    assert (await handle.preview_retry()).needs_later
    await retried(world, handle, later="keep")
    assert world.ledger == ["pack#1", "alert#1", "ship#1"]


async def test_the_first_card_is_not_reopened_unasked_after_the_second_has_paid(node, db, world):
    async def handler(job):
        try:
            await job.step("A", world.do)
        except StepFailed:
            await job.step("B", world.do)
            raise PermanentError("no mail address")  # noqa: B904

    world.declines = {"A"}
    await error_of(handle := await start(node, handler))
    await refuses(handle, "step 'B' did work")
    await db.execute("UPDATE bikesched_jobs SET ended_by = NULL, after_failure = NULL")  # as version 1 stored it
    await refuses(handle, "step 'B' did work")
    await handle.resolve("A", "B#1", later="keep")
    await handle.result(PATIENCE)
    assert world.ledger == ["B#1"]


async def test_resolving_a_second_card_that_timed_out_leaves_the_first_declined(node, world):
    async def handler(job):
        errors = []
        for card in "AB":
            try:
                return await job.step(card, world.do, **timeout(world))
            except StepFailed as error:
                errors.append(error)
        raise ExceptionGroup("no card", errors)

    world.declines, world.hangs = {"A"}, {"B"}
    await error_of(handle := await start(node, handler))
    world.mend()
    await refuses(handle, "step 'B' did work, or may have")
    await handle.resolve("B", "B#1")
    assert (await handle.result(PATIENCE), world.ledger) == ("B#1", ["B#1"])


async def test_steps_of_a_sibling_branch_need_no_decision(node, world):
    async def handler(job):
        failed = asyncio.Event()

        async def ship():
            try:
                await job.step("ship", world.do)
            finally:
                failed.set()

        async def bill():
            await job.step("invoice", world.do)
            await failed.wait()
            await job.step("mail", world.do)

        error, _ = await asyncio.gather(ship(), bill(), return_exceptions=True)
        if error:
            raise error

    world.declines = {"ship"}
    await error_of(handle := await start(node, handler))
    await retried(world, handle)
    assert world.ledger == ["invoice#1", "mail#1", "ship#1"]


@pytest.mark.parametrize("answer", ["lost", "never comes"])
@pytest.mark.parametrize("refunded", [False, True])
async def test_a_compensation_that_was_stopped_may_have_had_its_effect(node, world, answer, refunded):
    began = asyncio.Event()

    async def refund(charge):
        began.set()
        if answer == "lost":
            raise ConnectionError
        await asyncio.Event().wait()

    async def handler(job):
        charge = await job.step("charge", world.do, compensate=refund, retry=Retry(delay=600))
        await job.step("ship", world.do)
        return charge

    world.declines = {"ship"}
    handle = await start(node, handler)
    await began.wait()
    if answer == "lost":
        await reaches(handle, "waiting")
    await handle.cancel(compensate=False)
    await reaches(handle, "failed")
    world.mend()
    await refuses(handle, "the compensation of step 'charge' began")
    await (handle.resolve("charge", no_effect=True) if refunded else handle.retry(later="keep"))
    assert await handle.result(PATIENCE) == ("charge#2" if refunded else "charge#1")


async def test_a_timeout_that_version_1_stored_is_undone_before_it_gets_a_new_key(node, db, world):
    options = {}

    async def handler(job):
        await job.step("charge", world.do, **timeout(world), **options)

    world.hangs = {"charge"}
    await error_of(handle := await start(node, handler))
    [step] = (await handle.preview_retry(new_keys=True)).steps
    assert "under a new key, which may repeat its effect" in str(step)
    await db.execute("UPDATE bikesched_steps SET compensable = NULL")
    options["compensate"] = world.undo
    await refuses(handle, "step 'charge' may have had its effect", new_keys=True)
    await retried(world, handle, from_step="charge")
    assert world.ledger == ["charge#1", "undo charge#1", "charge#2"]


async def test_a_wait_that_the_job_gave_up_at_waits_again_for_the_new_intent(node, world):
    async def handler(job):
        intent = await job.step("intent", world.do, compensate=world.undo)
        seconds = 0 if intent == "intent#1" else 600
        with suppress(WaitTimeout):
            await job.wait_for_event("coupon", "coupon", 1, timeout=seconds)
        try:
            return await job.wait_for_event("payment", "paid", intent, timeout=seconds)
        except WaitTimeout:
            await job.cancel("unpaid")

    await reaches(handle := await start(node, handler), "cancelled")
    await node.publish("paid", "intent#2", "good")
    assert await retried(world, handle) == "good"
