"""A retry by hand knows what a dead node had begun, although the job was cancelled before another node ran it."""

import pytest

from bikesched import RetryRefused, current_step
from tests.steps.deploys import Interruption, interrupt, state_of, version
from tests.steps.helpers import refuse


async def test_a_step_may_have_used_a_result_that_was_then_undone(bikesched_harness):
    interruption, keys = Interruption(), []

    async def ship(charge) -> None:
        keys.append(current_step().key)
        await interruption.hang_once()

    async def handler(job):
        await job.step("ship", ship, await job.step("charge", int, compensate=bool))

    harness = await bikesched_harness(version(handler))
    handle = await interrupt(harness, interruption, crash=True)
    await handle.cancel()
    await harness.deploy(version(handler))
    await harness.advance(60)
    with pytest.raises(RetryRefused, match="step 'ship' may have been cut short"):
        await handle.retry()
    await handle.retry(later="redo")
    await handle.result(20)
    assert len(set(keys)) == 2


@pytest.mark.parametrize("undone", ["step", "child", "abort"])
async def test_a_compensation_may_have_had_its_effect(bikesched_harness, undone):
    interruption = Interruption()

    async def refund(charge) -> None:
        await interruption.hang_once()

    async def handler(job):
        if undone == "abort":
            await job.step("charge", refuse, abort=refund)
        await (
            job.call("charge", "child", 1, compensate=refund)
            if undone == "child"
            else job.step("charge", int, compensate=refund)
        )
        await job.step("ship", refuse)

    harness = await bikesched_harness(version(handler))
    handle = await interrupt(harness, interruption, crash=True)
    await handle.cancel(compensate=False)
    await harness.deploy(version(handler))
    await harness.advance(60)
    with pytest.raises(RetryRefused, match="the compensation of step 'charge' began"):
        await handle.retry()


async def test_from_step_does_not_replace_a_child_that_was_not_undone(bikesched_harness):
    charges = []

    async def handler(job):
        if job.payload == "child":
            await job.step("charge", charges.append, 1, compensate=lambda _: charges.pop())
            await job.sleep("wait", 50)
        else:
            await job.call("pay", "job", "child")

    harness = await bikesched_harness(app := version(handler))
    handle = await app.schedule("job")
    await harness.settle()
    await handle.cancel(compensate=False)
    await harness.settle()
    with pytest.raises(RetryRefused, match="cancelled without being undone"):
        await handle.retry(from_step="pay")
    await handle.retry()
    await harness.advance(60)
    assert (await state_of(handle), charges) == ("succeeded", [1])
