"""Steps that ran side by side before an error or a retry by hand do not hold a job whose handler is unchanged."""

import asyncio

import pytest

from bikesched import PermanentError
from tests.steps.deploys import Interruption, World, interrupt, state_of, version


def beside_an_interruption(world, interruption, first_branch):
    async def handler(job):
        async def second_branch():
            await world.step(job, "first")
            await job.sleep("let the other finish", 1)
            if "failed" not in world:
                world.append("failed")
                raise PermanentError("a bug")
            await world.step(job, "second")
            await job.step("third", interruption.hang_once)

        await asyncio.gather(first_branch(job), second_branch())

    return version(handler)


async def retry_and_deploy(harness, interruption, crash, same_app):
    handle = await harness.bikesched.schedule("job")
    await harness.advance(5)
    assert await handle.retry(later="keep")
    await interrupt(harness, interruption, crash, handle)
    await harness.deploy(same_app)
    await harness.advance(60)
    assert await harness.held() == []
    assert await state_of(handle) == "succeeded"


@pytest.mark.parametrize("crash", [False, True])
async def test_a_kept_step_may_lie_behind_one_that_runs_again(bikesched_harness, crash):
    world, interruption = World(), Interruption()

    async def book() -> None:
        world.append("book")
        if world.count("book") == 2:
            await asyncio.sleep(600)

    async def branch(job):
        await job.step("book", book, compensate=world.do)
        await world.step(job, "kept")

    apps = [beside_an_interruption(world, interruption, branch) for _ in range(2)]
    await retry_and_deploy(await bikesched_harness(apps[0]), interruption, crash, apps[1])
    assert world.count("kept") == 1


@pytest.mark.parametrize("crash", [False, True])
async def test_a_later_run_may_go_another_way(bikesched_harness, crash):
    world, interruption = World(), Interruption()

    async def second_branch(job):
        await world.step(job, "first")
        await job.step("second", interruption.hang_once)

    async def handler(job):
        if "failed" not in world:
            await asyncio.gather(world.step(job, "only at first"), world.step(job, "this too"))
            world.append("failed")
            raise PermanentError("a bug")
        slow = job.step("slow", asyncio.sleep, 0 if interruption.reached.is_set() else 600)
        await asyncio.gather(slow, second_branch(job))

    await retry_and_deploy(await bikesched_harness(version(handler)), interruption, crash, version(handler))


async def test_a_kept_step_may_lie_behind_the_last_one_before_a_shutdown(bikesched_harness):
    world, interruption, passed = World(), Interruption(), asyncio.Event()

    async def first_branch(job):
        await world.step(job, "book", compensate=lambda _: None)
        await world.step(job, "kept")
        passed.set()

    async def second_branch(job):
        await job.sleep("let the other finish", 1)
        if "failed" not in world:
            world.append("failed")
            passed.clear()
            raise PermanentError("a bug")
        await job.step("new", after_the_first_branch)

    async def after_the_first_branch() -> None:
        await passed.wait()
        await interruption.hang_once()

    async def handler(job):
        await asyncio.gather(first_branch(job), second_branch(job))

    await retry_and_deploy(await bikesched_harness(version(handler)), interruption, False, version(handler))
    assert (world.count("book"), world.count("kept")) == (2, 1)
