"""A retry by hand reopens what ended the job and what was undone, and nothing else."""

import asyncio
from contextlib import suppress

import pytest

from bikesched import (
    InvalidArgument,
    JobFailed,
    PermanentError,
    Retry,
    RetryRefused,
    SerializationError,
    StepFailed,
    WaitTimeout,
    current_step,
)
from tests.sagas.world import World
from tests.steps.helpers import PATIENCE, declare, error_of, start
from tests.support.nodes import reaches
from tests.support.waiting import until

ONCE = Retry(attempts=1)


@pytest.fixture
def world():
    return World()


@pytest.fixture(params=["stored", "as version 1 stored it"])
def fails(request, db):
    """Waits until the job has failed."""

    async def wait(handle):
        await error_of(handle)
        if request.param != "stored":
            await db.execute("UPDATE bikesched_jobs SET ended_by = NULL")

    return wait


async def retried(world, handle, **options):
    world.mend()
    assert await handle.retry(**options)
    return await handle.result(PATIENCE)


async def plain(step):
    await step


async def wrapped(step):
    try:
        await step
    except StepFailed as error:
        raise RuntimeError("no mail") from error


async def replaced(step):
    try:
        await step
    except StepFailed:
        raise PermanentError("no mail") from None


async def grouped(step):
    async with asyncio.TaskGroup() as group:
        group.create_task(step)


@pytest.mark.parametrize("through", [plain, wrapped, replaced, grouped])
async def test_a_failure_that_was_handled_stays(node, world, fails, through):
    async def handler(job):
        try:
            await job.step("card 'A'", world.do)
        except StepFailed:
            await job.step("card B", world.do)
            await through(job.step("it's the mail", world.do))

    world.declines = {"card 'A'", "it's the mail"}
    await fails(handle := await start(node, handler))
    await retried(world, handle)
    assert world.ledger == ["card B#1", "it's the mail#1"]


async def test_a_bug_after_a_handled_failure_does_not_reopen_it(node, world, fails):
    async def handler(job):
        try:
            await job.step("A", world.do)
        except StepFailed:
            await job.step("B", world.do)
            assert not world.declines

    world.declines = {"A"}
    await fails(handle := await start(node, handler))
    await retried(world, handle)
    assert world.ledger == ["B#1"]


async def test_a_loop_goes_on_in_the_round_that_failed(node, world, fails):
    timeout = 0

    async def handler(job):
        for month in range(3):
            await job.step(f"charge-{month}", world.do)
            with suppress(WaitTimeout):
                await job.wait_for_event(f"cancel-{month}", "cancel", 1, timeout=timeout if month < 2 else 0)

    world.declines = {"charge-2"}
    await fails(handle := await start(node, handler))
    timeout = 3600
    await retried(world, handle)
    assert world.ledger == ["charge-0#1", "charge-1#1", "charge-2#1"]


@pytest.mark.parametrize("new_keys", [False, True])
@pytest.mark.parametrize("in_child", [False, True])
async def test_a_step_that_timed_out_keeps_its_key_unless_told(node, world, fails, new_keys, in_child):
    async def pay(job):
        return await job.step("charge", world.do, timeout=0.05 if world.hangs else None, retry=ONCE)

    async def parent(job):
        return await job.call("child", "pay")

    world.hangs = {"charge"}
    declare(node, pay), declare(node, parent)
    await fails(handle := await node.schedule("parent" if in_child else "pay"))
    assert await retried(world, handle, new_keys=new_keys) == ("charge#2" if new_keys else "charge#1")


@pytest.mark.parametrize("how", ["call", "spawn", "map"])
async def test_a_child_gets_the_new_result_of_a_step_that_was_undone(node, world, how):
    async def ship(job):
        return await job.step("ship", world.do, job.payload)

    async def handler(job):
        reservation = await job.step("reserve", world.do, compensate=world.undo)
        if how == "spawn":
            await (await job.spawn("child", "ship", reservation)).result()
        else:
            await getattr(job, how)("child", "ship", [reservation] if how == "map" else reservation)

    world.declines = {"ship"}
    declare(node, ship)
    await error_of(handle := await start(node, handler))
    [old] = await node.admin.jobs(name="ship")
    with pytest.raises(RetryRefused, match="its parent has undone"):
        await node.job(old.id).retry()
    await retried(world, handle)
    with pytest.raises(RetryRefused, match="replaced"):
        await node.job(old.id).retry()
    assert world.ledger == ["reserve#1", "undo reserve#1", "reserve#2", "ship#1 reserve#2"]


async def test_a_child_that_did_work_is_not_replaced_unasked(node, world):
    async def ship(job):
        await job.step("postage", world.do)
        await job.step("ship", world.do)

    async def handler(job):
        await job.step("reserve", world.do, compensate=world.undo)
        await job.call("child", "ship")

    world.declines = {"ship"}
    declare(node, ship)
    await error_of(handle := await start(node, handler))
    with pytest.raises(RetryRefused, match="step 'child' did work"):
        await handle.retry()
    await retried(world, handle, later="keep")
    assert sorted(world.ledger) == ["postage#1", "reserve#1", "reserve#2", "ship#1", "undo reserve#1"]


@pytest.mark.parametrize("how", ["timeout, then an outage", "cancel"])
async def test_a_child_whose_call_was_cut_short_is_not_replaced_unasked(node, world, how):
    async def pay():
        if current_step().attempt > 1:
            raise OSError("503")
        await world.do()

    async def ship(job):
        await job.step("postage", pay, timeout=None if how == "cancel" else 0.05, retry=Retry(attempts=2, delay=0))

    async def handler(job):
        await job.step("reserve", world.do, compensate=world.undo)
        await job.call("child", "ship")

    world.hangs = {"postage"}
    declare(node, ship)
    handle = await start(node, handler)
    await until(lambda: "postage#1" in world.ledger)
    if how == "cancel":
        await handle.cancel()
    await reaches(handle, "cancelled" if how == "cancel" else "failed")
    with pytest.raises(RetryRefused, match="step 'child' did work"):
        await handle.retry()
    await retried(world, handle, later="keep")
    assert sorted(world.ledger) == ["postage#1", "reserve#1", "reserve#2", "undo reserve#1"]


async def test_a_child_whose_failure_was_handled_stays_also_in_bulk(node, world, fails):
    async def pay(job):
        await job.step("A", world.do)

    async def handler(job):
        try:
            await job.call("child", "pay")
        except JobFailed:
            await job.step("B", world.do)
        await job.step("mail", world.do)

    world.declines = {"A", "mail"}
    declare(node, pay)
    await fails(handle := await start(node, handler))
    world.mend()
    count = await node.admin.retry(state="failed")
    assert (count, count.refused) == (1, 1)
    await handle.result(PATIENCE)
    assert world.ledger == ["B#1", "mail#1"]


@pytest.mark.parametrize("paid_before", [False, True])
async def test_a_wait_moves_to_the_new_intent(node, db, world, paid_before):
    async def handler(job):
        intent = await job.step("intent", world.do, compensate=world.undo)
        approval = await job.wait_for_event("approval", "approved", "order")
        payment = await job.wait_for_event("payment", "paid", intent)
        await job.wait_for_event("end", "end", 1)
        return [approval, payment]

    handle = await start(node, handler)
    await node.publish("approved", "order", "yes")
    if paid_before:
        await node.publish("paid", "intent#1", "void")
    last = "SELECT true FROM bikesched_jobs WHERE awaiting = ARRAY[$1]"
    await until(lambda: db.fetchval(last, "end" if paid_before else "payment"))
    await handle.cancel()
    await reaches(handle, "cancelled")
    await db.execute("DELETE FROM bikesched_events")  # the approval that it took has expired
    await node.publish("paid", "intent#2", "good")
    await node.publish("end", 1)
    assert await retried(world, handle) == ["yes", "good"]


@pytest.mark.parametrize(("later", "labels"), [("keep", []), ("redo", ["label#2 reserve#2"])])
async def test_work_after_an_undone_step_needs_a_decision(node, world, later, labels):
    async def handler(job):
        reservation = await job.step("reserve", world.do, compensate=world.undo)
        await job.now("now")
        await job.sleep("pause", 0)
        await job.step("label", world.do, reservation)
        await job.step("mail", world.do)

    world.declines = {"mail"}
    await error_of(handle := await start(node, handler))
    before, plan = await handle.info(), await handle.preview_retry()
    with pytest.raises(RetryRefused, match="step 'label' did work") as refusal:
        await handle.retry()
    assert (plan.refusal, plan.needs_later) == (refusal.value.reason, True)
    assert (await node.admin.retry(all=True)).refused == 1
    assert await handle.info() == before
    world.ledger.append("retry")
    await retried(world, handle, later=later)
    assert world.ledger[4:] == ["reserve#2", *labels, "mail#1"]


async def test_the_preview_names_the_steps_and_keys_that_the_retry_then_uses(node, world):
    keys = []

    async def do():
        keys.append(current_step().key)
        return await world.do()

    async def handler(job):
        await job.step("quote", do)
        await job.step("reserve", do, compensate=world.undo)
        await job.step("mail", do)

    world.declines = {"mail"}
    await error_of(handle := await start(node, handler))
    plan = await handle.preview_retry()
    assert [f"{step.name} {step}" for step in plan.steps] == [
        "reserve runs again, under a new key (it was undone)",
        "mail runs again, under the same key (it ended the job)",
    ]
    await retried(world, handle)
    assert keys[3:] == [step.key for step in plan.steps]


async def test_from_step_undoes_and_redoes_the_end_of_a_job_that_succeeded(node, world):
    async def child(job):
        return await job.step("pack", world.do, job.payload)

    async def handler(job):
        await job.step("open", world.do, compensate=world.undo)
        charge = await job.step("charge", world.do, compensate=world.undo)
        await job.publish("tell", "charged", 1)
        return await job.call("child", "child", charge)

    declare(node, child)
    await (handle := await start(node, handler)).result(PATIENCE)
    assert [step.undo_first for step in (await handle.preview_retry(from_step="charge")).steps] == [True, False, False]
    assert await retried(world, handle, from_step="charge") == "pack#2"
    assert world.ledger[3:] == ["undo charge#1", "charge#2", "pack#2 charge#2"]
    assert len((await node.admin.events()).items) == 2


async def test_from_step_follows_the_handlers_order_also_after_an_earlier_retry(node, world):
    async def handler(job):
        try:
            await job.step("charge", world.do)
        finally:
            await job.step("log", world.do)

    world.declines = {"charge"}
    await error_of(handle := await start(node, handler))
    await retried(world, handle, later="keep")
    await retried(world, handle, from_step="log")
    assert world.ledger == ["log#1", "charge#1", "log#2"]


async def test_a_cancel_while_from_step_undoes_ends_the_job_and_undoes_the_rest(node, world):
    undoing, go_on = asyncio.Event(), asyncio.Event()

    async def slow_undo(result):
        undoing.set()
        await go_on.wait()
        await world.undo(result)

    async def handler(job):
        await job.step("open", world.do, compensate=world.undo)
        await job.step("charge", world.do, compensate=slow_undo)

    await (handle := await start(node, handler)).result(PATIENCE)
    await handle.retry(from_step="charge")
    await undoing.wait()
    assert await handle.cancel()
    go_on.set()
    await reaches(handle, "cancelled")
    assert world.ledger[2:] == ["undo charge#1", "undo open#1"]


async def test_bad_input_is_refused_with_the_cause_and_changes_nothing(node, world):
    async def handler(job):
        await job.step("charge", world.do, compensate=world.undo)
        await job.drop_compensations("sent")
        with suppress(StepFailed):
            await job.step("extra", world.do)
        await job.wait_for_event("go", "go", 1)
        await job.step("mail", world.do)

    world.declines = {"extra", "mail"}
    await reaches(handle := await start(node, handler), "waiting")
    for call in (handle.retry(from_step="charge"), handle.resolve("extra", "x")):
        with pytest.raises(RetryRefused, match="has not ended"):
            await call
    await node.publish("go", 1)
    await error_of(handle)
    before = await handle.info()
    for call, error, cause in [
        (handle.retry(from_step="charge"), RetryRefused, "cross drop_compensations in step 'sent'"),
        (handle.retry(from_step="typo"), RetryRefused, "has no step 'typo'"),
        (handle.retry(later="both"), InvalidArgument, "'keep' or 'redo'"),
        (handle.resolve("typo", "x"), RetryRefused, "has no step 'typo'"),
        (handle.resolve("charge", "x"), RetryRefused, "has a result"),
        (handle.resolve("extra", "x"), RetryRefused, "caught the failure"),
        (handle.resolve("go", "x"), RetryRefused, "is a wait"),
        (handle.resolve("mail", 7), SerializationError, "step 'mail'"),
        (handle.resolve("mail"), InvalidArgument, "either"),
        (handle.resolve("mail", None, no_effect=True), InvalidArgument, "either"),
    ]:
        with pytest.raises(error, match=cause):
            await call
    assert await handle.info() == before


async def test_a_resolved_step_gives_its_result_and_can_be_undone(node, world):
    async def handler(job):
        charge = await job.step("charge", world.do, compensate=world.undo)
        await job.step("receipt", world.do, charge)
        await job.cancel()

    world.declines = {"charge"}
    await error_of(handle := await start(node, handler))
    await node.admin.resolve(handle.id, "charge", "by phone", actor="ada")
    await reaches(handle, "cancelled")
    assert world.ledger == ["receipt#1 by phone", "undo by phone"]
    assert [(entry.action, entry.actor) for entry in await node.admin.history(handle.id)] == [("resolve", "ada")]


async def test_a_resolve_whose_retry_refuses_is_taken_back(node, world):
    async def handler(job):
        await job.step("reserve", world.do, compensate=world.undo)
        return await job.step("charge", world.do)

    world.declines = {"charge"}
    await error_of(handle := await start(node, handler))
    before = await handle.info()
    with pytest.raises(RetryRefused, match="the result given for step 'charge' may depend"):
        await handle.resolve("charge", "by phone")
    assert await handle.info() == before
    await handle.resolve("charge", "by phone", later="keep")
    assert await handle.result(PATIENCE) == "by phone"


async def test_a_compensation_that_was_done_by_hand_is_resolved(node, world):
    async def handler(job):
        await job.step("charge", world.do, compensate=world.undo)
        await job.cancel()

    world.declines = {"undo charge#1"}
    await reaches(handle := await start(node, handler), "compensation_failed")
    await handle.resolve("charge", no_effect=True)
    await reaches(handle, "cancelled")
    assert world.ledger == ["charge#1"]


async def test_a_retry_that_is_sent_again_counts_once(node, db, world):
    async def handler(job):
        await job.step("charge", world.do)

    await (handle := await start(node, handler)).result(PATIENCE)
    for _ in range(2):
        call = """SELECT action FROM bikesched_retry_job($1, '{"from_step": "charge"}', $1, 'ada') LIMIT 1"""
        assert await db.fetchval(call, handle.id) == "resume"
        await handle.result(PATIENCE)
    assert world.ledger == ["charge#1", "charge#2"]


@pytest.mark.parametrize("found", ["charge#1", None])
async def test_an_unknown_outcome_is_resolved_and_the_undoing_goes_on(node, world, found):
    async def handler(job):
        await job.step("charge", world.do, compensate=world.undo, timeout=0.05, retry=Retry(attempts=1, delay=0.01))

    world.hangs = {"charge"}
    await reaches(handle := await start(node, handler), "compensation_failed")
    await (handle.resolve("charge", found) if found else handle.resolve("charge", no_effect=True))
    await reaches(handle, "failed")
    assert world.ledger == ["charge#1", *(["undo charge#1"] if found else [])]
    assert await retried(world, handle) is None
    assert ("charge#2" in world.ledger) == bool(found)


async def test_a_child_that_was_undone_is_replaced_and_can_be_undone_again(node, world):
    async def book(job):
        return await job.step("book", world.do)

    async def handler(job):
        await job.call("child", "book", compensate=world.undo)
        await job.step("mail", world.do)

    world.declines = {"mail"}
    declare(node, book)
    await error_of(handle := await start(node, handler))
    await handle.retry()
    await error_of(handle)
    assert world.ledger == ["book#1", "undo book#1", "book#2", "undo book#2"]
