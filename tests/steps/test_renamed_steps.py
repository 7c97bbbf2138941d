"""A renamed step does not run twice: beside a wait, after an error or a postponement, or after an interruption."""

import asyncio
from functools import partial

import asyncpg
import pytest

from bikesched import StepFailed, current_step
from bikesched._run.fingerprint import fingerprint
from tests.steps.deploys import Interruption, World, interrupt, state_of, version
from tests.steps.helpers import refuse


async def before_a_wait(job, charge):
    await asyncio.gather(charge(), job.sleep("wait", 50))


async def after_a_wait(job, charge):
    await asyncio.gather(job.sleep("wait", 50), charge())


async def after_io_and_a_wait_of_its_own(job, charge):
    async def branch():
        await job.sleep("short", 1)
        await asyncio.sleep(0.02)
        await charge()

    await asyncio.gather(job.sleep("wait", 50), branch())


async def while_a_timer_runs(job, charge):
    timer = asyncio.create_task(job.sleep("wait", 50))
    await asyncio.sleep(0)
    await charge()
    await timer


async def before_an_error(job, charge):
    await charge()
    if job.attempt == 1:
        raise OSError


async def before_a_postponement(job, charge):
    await job.sleep("wait", 1)
    if not await charge():
        await job.postpone(50)


async def beside_a_later_step(job, charge):
    deployed, _ = await asyncio.gather(charge(), job.step("later", asyncio.sleep, 0.1))
    if not deployed:
        await job.postpone(50)


async def beside_a_watcher(job, charge):
    watcher = asyncio.create_task(job.wait_for_event("stop", "stop", "key"))
    if not await charge():
        await job.postpone(50)
    watcher.cancel()


async def after_a_caught_failure(job, charge):
    try:
        await job.step("first card", refuse)
    except StepFailed:
        if not await charge():
            await job.postpone(50)


def release(shape, world, change=None):
    async def handler(job):
        async def charge():
            renamed = change == "renamed" or (change == "guarded" and await job.patched("card"))
            if change != "removed":
                await world.step(job, "charge-card" if renamed else "charge")
            if change == "added":
                await world.step(job, "receipt")
            return change is not None

        await shape(job, charge)
        await world.step(job, "ship")

    return version(handler)


BESIDE_A_WAIT = [before_a_wait, after_a_wait, after_io_and_a_wait_of_its_own, while_a_timer_runs]
UNFINISHED = [before_an_error, before_a_postponement, beside_a_later_step, beside_a_watcher, after_a_caught_failure]


@pytest.mark.parametrize("shape", BESIDE_A_WAIT + UNFINISHED)
async def test_a_rename_holds_the_job_until_it_is_guarded(bikesched_harness, shape):
    harness = await bikesched_harness(app := release(shape, world := World()))
    handle = await app.schedule("job")
    await harness.advance(0 if shape is before_an_error else 5)
    await harness.deploy(release(shape, world, "renamed"))
    await harness.advance(100)
    [held] = await harness.held()
    assert "'charge-card'" in held.divergence and world == ["charge"]

    await harness.deploy(release(shape, world, "guarded"))
    assert (await state_of(handle), world) == ("succeeded", ["charge", "ship"])


@pytest.mark.parametrize("shape", [before_a_wait, after_a_wait])
@pytest.mark.parametrize(("change", "done"), [("removed", ["charge", "ship"]), ("added", ["charge"])])
async def test_beside_a_wait_a_step_may_be_removed_but_not_added(bikesched_harness, shape, change, done):
    harness = await bikesched_harness(app := release(shape, world := World()))
    await app.schedule("job")
    await harness.settle()
    await harness.deploy(release(shape, world, change))
    await harness.advance(100)
    assert (world, len(await harness.held())) == (done, change == "added")


async def test_a_retry_after_a_fix_that_renames_is_held_until_it_is_accepted(bikesched_harness):
    def app(name):
        async def handler(job):
            await world.step(job, "reserve", compensate=lambda _: None)
            await world.step(job, name)
            if name == "charge":
                raise KeyError("a bug")

        return version(handler, attempts=1)

    world = World()
    harness = await bikesched_harness(old := app("charge"))
    handle = await old.schedule("job")
    await harness.settle()
    await harness.deploy(new := app("charge-card"))
    await handle.retry(later="keep")
    assert (len(await harness.held()), world.named("charge")) == (1, ["charge"])
    await new.admin.accept_changes(id=handle.id)
    await harness.settle()
    assert (await state_of(handle), world.named("charge")) == ("succeeded", ["charge", "charge-card"])


async def test_a_fix_may_omit_and_reorder_steps_and_need_not_clean_up(bikesched_harness):
    def app(*names):
        async def handler(job):
            try:
                for name in names:
                    await world.step(job, name)
                if "d" not in names:
                    raise OSError
            except OSError:
                await world.step(job, "clean-up")
                raise

        return version(handler)

    world = World()
    harness = await bikesched_harness(old := app("a", "b", "c"))
    handle = await old.schedule("job")
    await harness.settle()
    await harness.deploy(app("c", "a", "d"))
    await harness.advance(60)
    assert (await state_of(handle), world) == ("succeeded", ["a", "b", "c", "clean-up", "d"])


async def test_the_same_code_may_take_another_way_on_another_node(bikesched_harness):
    def app():
        async def handler(job):
            await job.step(f"provider-{job.attempt}", int)
            if job.attempt == 1:
                raise OSError

        return version(handler)

    harness = await bikesched_harness(old := app())
    handle = await old.schedule("job")
    await harness.settle()
    await harness.deploy(app())
    await harness.advance(60)
    assert await state_of(handle) == "succeeded"


async def test_a_branch_that_was_behind_a_shared_lock_goes_on(bikesched_harness):
    lock = asyncio.Lock()

    async def handler(job):
        async def branch():
            async with lock:
                await job.step("work", int)

        await asyncio.gather(job.sleep("wait", 5), branch())

    harness = await bikesched_harness(app := version(handler))
    async with lock:
        handle = await app.schedule("job")
        await harness.settle()
    await harness.advance(5)
    assert await state_of(handle) == "succeeded"


@pytest.mark.parametrize("before", ["nothing", "step", "wait"])
@pytest.mark.parametrize("crash", [False, True])
async def test_a_guard_keeps_the_name_of_a_step_that_was_interrupted(bikesched_harness, before, crash):
    interruption = Interruption()

    def app(guarded):
        async def handler(job):
            if before != "nothing":
                await (job.step("first", int) if before == "step" else job.sleep("first", 0))
            await job.step("charge-card" if guarded and await job.patched("card") else "charge", interruption.hang_once)
            return await job.patched("later")

        return version(handler)

    harness = await bikesched_harness(old := app(False))
    handle = await old.schedule("job")
    await interruption.reached.wait()
    if crash:  # the job is on a node that does not exist, so the old node cannot hand it back
        connection = await asyncpg.connect(harness.dsn)
        await connection.execute("UPDATE bikesched_jobs SET node_id = gen_random_uuid()")
        await connection.close()
    await harness.deploy(app(True))
    await harness.advance(60)
    assert await handle.result(20) is True
    assert [step.name for step in (await handle.info()).steps if "charge" in step.name] == ["charge"]


async def test_a_guard_keeps_the_key_of_an_interrupted_step_in_a_slower_branch(bikesched_harness):
    interruption, keys = Interruption(), []

    async def pay() -> None:
        keys.append(current_step().key)
        await interruption.hang_once()

    def app(guarded):
        async def handler(job):
            async def slower():
                await asyncio.sleep(0.2)
                await job.step("charge-card" if guarded and await job.patched("card") else "charge", pay)

            await asyncio.gather(job.step("fee", asyncio.sleep, 0 if guarded else 600), slower())

        return version(handler)

    harness = await bikesched_harness(app(False))
    handle = await interrupt(harness, interruption, crash=True)
    await harness.deploy(app(True))
    await handle.result(20)
    assert keys == [keys[0]] * 2


def shop(interruption, world, before, *names):
    """Its steps have those names, as if the code spelled them out."""

    async def handler(job):
        if before != "nothing":
            await (job.step("first", int) if before == "step" else job.sleep("first", 0))
        for name in names:
            await job.step(f"{name}{job.payload}", call, name)

    async def call(name) -> None:
        world.append(name)
        await interruption.hang_once()

    return version(handler)


@pytest.mark.parametrize(("before", "crash"), [("nothing", True), ("step", True), ("wait", False), ("nothing", False)])
async def test_renaming_a_step_that_was_interrupted_holds_the_job(bikesched_harness, before, crash):
    app = partial(shop, interruption := Interruption(), world := [], before)
    harness = await bikesched_harness(app("charge-", "ship-"))
    handle = await interrupt(harness, interruption, crash)
    await harness.deploy(app("charge-card-", "ship-"))
    await harness.advance(3600)
    [held] = await harness.held()
    assert "'charge-card-4711', which may be a new name" in held.divergence and world == ["charge-"]

    if before == "nothing":
        await harness.bikesched.admin.accept_changes(id=handle.id)
    else:
        await harness.deploy(app("charge-", "ship-"))
    await handle.result(20)
    assert world == ["charge-", "charge-card-" if before == "nothing" else "charge-", "ship-"]


@pytest.mark.parametrize("names", [("check-", "charge-", "ship-"), ("charge-", "deliver-")])
@pytest.mark.parametrize("crash", [False, True])
async def test_other_steps_ahead_of_an_interrupted_job_may_change(bikesched_harness, names, crash):
    app = partial(shop, interruption := Interruption(), world := [], "step")
    harness = await bikesched_harness(app("charge-", "ship-"))
    handle = await interrupt(harness, interruption, crash)
    await harness.deploy(app(*names))
    await handle.result(20)
    assert world == ["charge-", *names]


@pytest.mark.parametrize(("beside", "crash"), [(False, True), (True, True), (True, False)])
async def test_a_name_that_comes_from_data_gets_no_second_key(bikesched_harness, beside, crash):
    interruption, keys, names = Interruption(), [], {"payment": "A"}
    paying = asyncio.Event()

    async def pay() -> None:
        keys.append(current_step().key)
        paying.set()
        await (asyncio.sleep(0 if interruption.reached.is_set() else 600) if beside else interruption.hang_once())

    async def other_branch(job):
        await job.step("later", paying.wait)
        await job.step("last", interruption.hang_once)

    async def handler(job):
        payment = job.step(names["payment"], pay)
        await (asyncio.gather(payment, other_branch(job)) if beside else payment)

    harness = await bikesched_harness(version(handler))
    handle = await interrupt(harness, interruption, crash)
    names["payment"] = "B"
    await harness.deploy(version(handler))
    await harness.advance(60)
    [held] = await harness.held()
    assert "'B'" in held.divergence and len(keys) == 1

    names["payment"] = "A"
    await harness.deploy(version(handler))
    await handle.result(20)
    assert keys == [keys[0]] * 2


async def test_renaming_a_step_that_ran_after_an_error_holds_the_job(bikesched_harness):
    def app(name):
        async def handler(job):
            try:
                raise OSError
            except OSError:
                await world.step(job, name)
                raise

        return version(handler)

    world = World()
    harness = await bikesched_harness(old := app("refund"))
    handle = await old.schedule("job")
    await harness.settle()
    await harness.deploy(app("refund-card"))
    await harness.advance(600)
    [held] = await harness.held()
    assert "'refund-card'" in held.divergence and world == ["refund"]
    await harness.deploy(app("refund"))
    await harness.advance(600)
    assert (await state_of(handle), world) == ("failed", ["refund"])


async def test_a_guard_is_true_after_an_error_that_interrupted_no_step(bikesched_harness):
    async def handler(job):
        if job.attempt == 1:
            raise OSError
        return await job.patched("check")

    harness = await bikesched_harness(app := version(handler))
    handle = await app.schedule("job")
    await harness.advance(60)
    assert await handle.result(5) is True


SOURCE = """
NAME = "constant"
def helper(job, name="default"): return job.step("in helper", NAME)
class Billing:
    def charge(self, job): return job.step("in method")
billing = Billing()
async def handler(job):
    await helper(job), billing.charge(job), (lambda: job.step("in lambda"))
def unused(): return "elsewhere"
"""


def fingerprint_of(source):
    exec(source, names := {"__name__": "shop"})
    return fingerprint(names["handler"])


def test_a_fingerprint_follows_the_code_that_a_handler_refers_to():
    for text in ("constant", "default", "in helper", "in method", "in lambda"):
        assert fingerprint_of(SOURCE.replace(text, "other")) != fingerprint_of(SOURCE)
    assert fingerprint_of("# moved\n" + SOURCE.replace("elsewhere", "other")) == fingerprint_of(SOURCE)
