"""A changed handler never silently does again, or belatedly, what lies behind a job."""

import asyncio

import asyncpg
import pytest

from bikesched import PermanentError, UsageError
from tests.steps.deploys import MONTH, Interruption, World, state_of, subscription, version
from tests.steps.helpers import refuse


@pytest.fixture
def world():
    return World()


@pytest.fixture
def begin(bikesched_harness):
    async def begin(app, after=0, **options):
        harness = await bikesched_harness(app, **options)
        handle = await app.schedule("job")
        await harness.advance(after)
        return harness, handle

    return begin


async def test_a_step_added_to_a_loop_holds_the_job_and_with_patched_runs_once(begin, world, caplog):
    harness, handle = await begin(subscription(world), 25 * MONTH)
    await harness.deploy(subscription(world, "plain"))
    await harness.advance(MONTH)

    [held] = await harness.held()
    assert held.id == handle.id
    assert "'receipt-0'" in held.divergence and "'month-25'" in held.divergence and "job.patched()" in held.divergence
    assert held.divergence in caplog.text and held.divergence in harness.report()
    info = await handle.info()
    assert (info.state, info.attempt, info.error) == ("waiting", 1, None)
    assert len(world) == 26

    await harness.deploy(subscription(world, "patched"))
    assert world[26:] == ["charge-26", "receipt-26"]
    await harness.advance(5 * MONTH)
    assert world.named("receipt") == [f"receipt-{month}" for month in range(26, 30)]
    assert await state_of(handle) == "succeeded"


@pytest.mark.parametrize(("receipts", "first"), [("patched", 3), ("catch_up", 0)])
@pytest.mark.parametrize("replay", [False, True])
async def test_a_guarded_addition_holds_nothing(begin, world, receipts, first, replay):
    harness, handle = await begin(subscription(world), 2 * MONTH, replay=replay)
    await harness.deploy(subscription(world, receipts))
    await harness.advance(2 * MONTH)
    assert world.named("receipt") == [f"receipt-{month}" for month in range(first, 5)]
    assert (await harness.held(), await state_of(handle)) == ([], "waiting")


ADDITIONS = {
    "step": lambda job, **o: job.step("new", int, **o),
    "transaction": lambda job, **o: job.transaction("new", lambda connection: connection.fetchval("SELECT 1"), **o),
    "poll": lambda job, **o: job.poll("new", lambda: 1, every=1, **o),
    "sleep": lambda job, **o: job.sleep("new", 5, **o),
    "now": lambda job, **o: job.now("new", **o),
    "event": lambda job, **o: job.wait_for_event("new", "go", "key", **o),
    "any_event": lambda job, **o: job.wait_for_any("new", {"go": ("go", "key")}, **o),
    "publish": lambda job, **o: job.publish("new", "done", "key", **o),
    "call": lambda job, **o: job.call("new", "child", 1, **o),
    "spawn": lambda job, **o: job.spawn("new", "child", 1, **o),
    "map": lambda job, **o: job.map("new", "child", [1], **o),
    "no_return": lambda job, **o: job.drop_compensations("new", **o),
}


async def test_every_kind_of_step_is_held_and_can_catch_up(bikesched_harness):
    def app(**options):
        async def handler(job):
            if options:
                await ADDITIONS[job.payload](job, **options)
            await job.sleep("wait", 60)

        return version(handler)

    harness = await bikesched_harness(old := app())
    handles = await old.schedule_many("job", list(ADDITIONS))
    await harness.settle()
    await old.publish("go", "key")
    await harness.deploy(app(catch_up=False))
    await harness.advance(60)
    assert len(await harness.held()) == len(ADDITIONS)
    assert {step.name for handle in handles for step in (await handle.info()).steps} == {"wait"}

    await harness.deploy(app(catch_up=True))
    await harness.advance(10)
    for handle in handles:
        info = await handle.info()
        assert (info.state, [step.name for step in info.steps]) == ("succeeded", ["wait", "new"])


async def test_a_wait_that_catches_up_leaves_the_mark_where_it_was(begin, world):
    async def old(job):
        await job.sleep("wait", 60)

    async def new(job):
        await job.sleep("pause", 5, catch_up=True)
        await world.step(job, "unguarded")
        await job.sleep("wait", 60)

    harness, _ = await begin(version(old))
    await harness.deploy(version(new))
    await harness.advance(100)
    assert (len(await harness.held()), world) == (1, [])


@pytest.mark.parametrize("change", ["renamed", "returns", "raises"])
async def test_a_handler_that_loses_the_mark_holds_the_job_until_it_is_rolled_back(begin, world, change):
    async def old(job):
        await world.step(job, "charge", compensate=lambda _: world.append("refund"))
        await job.wait_for_event("paid", "paid", "key", timeout=3600)

    async def new(job):
        if change == "raises":
            raise PermanentError("a bug")
        if change == "renamed":
            await world.step(job, "charge-card")

    harness, handle = await begin(first := version(old))
    await harness.deploy(version(new))
    await first.publish("paid", "key")
    [held] = await harness.held()
    assert {"renamed": "'charge-card'", "returns": "returns", "raises": "a bug"}[change] in held.divergence
    await harness.deploy(first)
    assert (await state_of(handle), world) == ("succeeded", ["charge"])


async def test_omitting_and_reordering_other_steps_is_harmless(begin, world):
    def app(*names):
        async def handler(job):
            for name in names:
                await world.step(job, name)
            await job.sleep("wait", 60)
            await world.step(job, "after")

        return version(handler)

    harness, handle = await begin(app("a", "b", "c"))
    await harness.deploy(app("c", "a"))
    await harness.advance(60)
    assert (await state_of(handle), world) == ("succeeded", ["a", "b", "c", "after"])


async def test_one_branch_that_reaches_its_wait_does_not_end_the_past_of_another(begin, world):
    def app(receipts):
        async def handler(job):
            async def bill():
                await asyncio.sleep(0.01)
                for month in range(5):
                    if receipts:
                        await world.step(job, f"receipt-{month}")
                    await job.sleep(f"month-{month}", MONTH)

            await asyncio.gather(job.wait_for_event("stop", "stop", "key"), bill())

        return version(handler)

    harness, _ = await begin(app(False), MONTH)
    await harness.deploy(app(True))
    await harness.advance(MONTH)
    assert (len(await harness.held()), world) == (1, [])


async def test_after_a_hand_back_the_mark_is_the_last_recorded_step(bikesched_harness, world):
    interruption = Interruption()

    def app(charge):
        async def handler(job):
            await world.step(job, charge)
            await job.step("ship", interruption.hang_once)

        return version(handler)

    harness = await bikesched_harness(old := app("charge"))
    await old.schedule("job")
    await interruption.reached.wait()
    await harness.deploy(app("charge-card"))
    await harness.advance(301)
    assert (len(await harness.held()), world) == (1, ["charge"])


async def test_a_held_job_is_tried_every_five_minutes(begin, world):
    broken = []

    async def handler(job):
        if not broken:
            await job.sleep("wait", 60)

    harness, handle = await begin(version(handler))
    broken.append(True)
    await harness.advance(60)
    broken.clear()
    await harness.advance(299)
    assert await state_of(handle) == "waiting"
    await harness.advance(2)
    assert await state_of(handle) == "succeeded"


async def test_a_held_job_is_cancelled_and_undone_along_the_way_that_it_took(begin, world):
    async def old(job):
        await world.step(job, "charge", compensate=lambda _: world.append("refund"))
        await job.sleep("wait", 60)

    async def new(job):
        name = "charge-card" if await job.patched("card") else "charge"
        await world.step(job, name, compensate=lambda _: world.append("refund"))

    harness, handle = await begin(version(old))
    await harness.deploy(version(new))
    await harness.advance(60)
    assert len(await harness.held()) == 1
    await handle.cancel()
    assert (await harness.held(), await state_of(handle), world) == ([], "cancelled", ["charge", "refund"])


async def test_patched_keeps_the_old_name_of_a_step_that_a_failed_attempt_recorded(begin, world):
    async def old(job):
        await world.step(job, "charge")
        raise OSError

    async def new(job):
        await world.step(job, "charge-card" if await job.patched("card") else "charge")
        return await job.patched("later")

    harness, handle = await begin(version(old))
    await harness.deploy(version(new))
    await harness.advance(60)
    assert (await handle.result(5), world) == (True, ["charge"])


async def test_a_retry_moves_the_mark_back_and_earlier_rounds_stay_unpatched(begin, world):
    def app(mended):
        async def charge(month) -> None:
            if month == 2 and not mended:
                raise PermanentError("declined")

        async def handler(job):
            for month in range(4):
                await job.step(f"charge-{month}", charge, month)
                if mended == "plain" or (mended and await job.patched("receipts")):
                    await world.step(job, f"receipt-{month}")

        return version(handler)

    harness, handle = await begin(app(None))
    await harness.deploy(app("plain"))
    await handle.retry()
    assert len(await harness.held()) == 1
    await harness.deploy(app("patched"))
    assert (await state_of(handle), world) == ("succeeded", ["receipt-2", "receipt-3"])


async def test_any_reopened_step_ends_the_past(begin, world):
    """Retries can leave the steps' records in another order than the handler's, and the mark on the later step."""

    async def handler(job):
        await world.step(job, "first", compensate=lambda _: None)
        await job.step("second", refuse)

    harness, handle = await begin(app := version(handler))
    await app.queue("default").pause()
    await handle.retry()
    connection = await asyncpg.connect(harness.dsn)
    await connection.execute("UPDATE bikesched_jobs SET mark = '{second}'")
    await connection.close()
    await app.queue("default").resume()
    assert (await harness.held(), world) == ([], ["first", "first"])


async def test_patched_is_refused_inside_a_step(begin):
    async def handler(job):
        await job.step("outer", job.patched, "inner")

    _, handle = await begin(version(handler))
    error = (await handle.info()).error
    assert error.type == UsageError.__name__ and "inside step 'outer'" in error.message


@pytest.mark.parametrize("woken", [False, True])
async def test_a_job_without_a_stored_mark_is_protected_by_its_records(begin, world, woken):
    """That is how version 1 left its jobs."""
    harness, _ = await begin(app := subscription(world), 2 * MONTH)
    await app.queue("default").pause()
    await harness.advance(MONTH if woken else 0)
    connection = await asyncpg.connect(harness.dsn)
    await connection.execute("UPDATE bikesched_jobs SET mark = NULL, mark_sequence = NULL")
    await connection.close()
    await harness.deploy(subscription(world, "plain"))
    await app.queue("default").resume()
    await harness.advance(MONTH)
    assert (len(await harness.held()), world.named("receipt")) == (1, [])
