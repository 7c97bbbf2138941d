"""Work that a retry by hand keeps is not done again under a new name, however often the job is retried."""

import asyncio

import pytest

from bikesched import PermanentError, Retry, StepFailed, current_step
from tests.steps.deploys import Interruption, World, interrupt, state_of, version


async def after_an_undone_step(job, reserve, charge, ship):
    await reserve()
    await charge()
    await ship()


async def before_a_wait(job, reserve, charge, ship):
    await reserve()
    await charge()
    await job.sleep("wait", 1)
    await ship()


async def in_another_branch(job, reserve, charge, ship):
    async def fulfil():
        await reserve()
        await job.sleep("wait", 1)
        await ship()

    await asyncio.gather(fulfil(), charge())


class Shop(World):
    sold_out, busy = True, False

    async def ship(self) -> None:
        if self.sold_out:
            raise PermanentError("sold out")

    async def reserve(self) -> None:
        if self.busy:
            self.busy = False
            raise OSError

    def release(self, shape, change=None):
        async def handler(job):
            async def charge():
                renamed = change == "renamed" or (change == "guarded" and await job.patched("card"))
                await self.step(job, "charge-card" if renamed else "charge")

            def reserve():
                return job.step("reserve", self.reserve, compensate=lambda _: None, retry=Retry(delay=30))

            await shape(job, reserve, charge, lambda: job.step("ship", self.ship))
            await job.sleep("month", 5)
            return await job.patched("later")

        return version(handler)


@pytest.mark.parametrize("shape", [after_an_undone_step, before_a_wait, in_another_branch])
async def test_a_rename_holds_the_job_and_a_guard_keeps_the_name(bikesched_harness, shape):
    harness = await bikesched_harness(old := (shop := Shop()).release(shape))
    handle = await old.schedule("job")
    await harness.advance(5)
    await handle.retry(later="keep")
    await harness.advance(5)

    await harness.deploy(shop.release(shape, "renamed"))
    await handle.retry(later="keep")
    await harness.advance(5)
    assert (len(await harness.held()), shop) == (1, ["charge"])

    await harness.deploy(shop.release(shape, "guarded"))
    assert await state_of(handle) == "failed"
    shop.sold_out, shop.busy = False, True  # the reopened step waits before the job comes to the kept one
    await handle.retry(later="keep")
    await harness.advance(600)
    assert (await handle.result(5), shop) == (True, ["charge"])


async def because_of_a_failure(job, reserve, charge, ship):
    try:
        await ship()
    except StepFailed:
        await charge()
        raise


async def test_a_guard_keeps_the_name_of_work_that_followed_the_failure(bikesched_harness):
    harness = await bikesched_harness(old := (shop := Shop()).release(because_of_a_failure))
    handle = await old.schedule("job")
    await harness.settle()
    await harness.deploy(shop.release(because_of_a_failure, "guarded"))
    await handle.retry(later="keep")
    await harness.settle()
    assert (await state_of(handle), shop) == ("failed", ["charge"])


async def test_a_guard_keeps_the_key_of_a_failed_step_behind_an_undone_one(bikesched_harness):
    keys = []

    async def charge() -> None:
        keys.append(current_step().key)
        if len(keys) == 1:
            raise ConnectionError

    def app(guarded):
        async def handler(job):
            await job.step("reserve", int, compensate=bool)
            await job.step("charge-card" if guarded and await job.patched("card") else "charge", charge)

        return version(handler, attempts=1)

    harness = await bikesched_harness(old := app(False))
    handle = await old.schedule("job")
    await harness.settle()
    await harness.deploy(app(True))
    await handle.retry()
    await handle.result(20)
    assert keys == [keys[0]] * 2


@pytest.mark.parametrize("ending", ["fails", "is cancelled between attempts"])
async def test_renaming_a_step_that_only_raised_behind_an_undone_one_holds_the_job(bikesched_harness, ending):
    keys = []

    async def charge() -> None:
        keys.append(current_step().key)
        raise ConnectionError  # only the answer is lost

    async def before(job):
        await job.step("reserve", int, compensate=bool)
        await job.step("charge", charge, retry=Retry(attempts=1 if ending == "fails" else 2, delay=600))

    async def after(job):
        await job.step("reserve", int, compensate=bool)
        await job.step("pay", charge)

    harness = await bikesched_harness(old := version(before))
    handle = await old.schedule("job")
    await harness.settle()
    await handle.cancel()
    await harness.settle()
    await harness.deploy(version(after))
    assert await handle.retry()
    await harness.settle()
    [held] = await harness.held()
    assert "step 'pay'" in held.divergence and len(keys) == 1


async def test_a_rename_holds_a_job_that_was_cancelled_while_it_waited(bikesched_harness):
    harness = await bikesched_harness(old := (shop := Shop()).release(before_a_wait))
    handle = await old.schedule("job")
    await harness.settle()
    await handle.cancel()
    await harness.settle()
    await harness.deploy(shop.release(before_a_wait, "renamed"))
    assert await handle.retry(later="keep")
    await harness.advance(5)
    assert (len(await harness.held()), shop) == (1, ["charge"])


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("name", ["charge", "pay"])
async def test_only_a_rename_holds_a_job_that_was_cancelled_after_an_interruption(bikesched_harness, crash, name):
    world, interruption = World(), Interruption()

    def app(payment):
        async def handler(job):
            await job.step("reserve", int, compensate=bool)
            await world.step(job, payment)
            await job.step("ship", interruption.hang_once)

        return version(handler)

    harness = await bikesched_harness(app("charge"))
    handle = await interrupt(harness, interruption, crash)
    await harness.bikesched.queue("default").pause()
    await harness.deploy(app(name))
    await harness.advance(60)
    await handle.cancel()
    await harness.bikesched.queue("default").resume()
    await harness.advance(60)
    assert await state_of(handle) == "cancelled"

    assert await handle.retry(later="keep")
    await harness.advance(60)
    assert (await state_of(handle), world) == ("succeeded" if name == "charge" else "waiting", ["charge"])
