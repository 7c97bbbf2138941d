"""Settling, and moving the clock through each kind of deadline."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from bikesched import Bikesched, Daily, InvalidArgument, JobCancelled, Rate, Retry, WaitTimeout
from bikesched.testing import NotSettled

SECOND, HOUR, DAY = timedelta(seconds=1), timedelta(hours=1), timedelta(days=1)
NEW_YEAR = datetime(2031, 1, 1, tzinfo=UTC)


@pytest.fixture
def app():
    return Bikesched(poll_interval=3600)


@pytest.fixture
async def harness(app, bikesched_harness):
    return await bikesched_harness(app, start_at=NEW_YEAR)


@pytest.fixture
def starts(app):
    """The job "note" appends its payload, and the whole seconds since the test began."""
    seen = []

    @app.handler("note")
    async def note(job):
        seen.append((job.payload, round((await job.now("now") - NEW_YEAR).total_seconds())))

    return seen


async def state(handle):
    return (await handle.info()).state


async def test_chained_waits_end_exactly_when_their_sum_has_passed(app, harness):
    @app.handler("patient")
    async def patient(job):
        await job.sleep("nap", DAY)
        with pytest.raises(WaitTimeout):
            await job.wait_for_event("answer", "answered", "key", timeout=2 * DAY)

    handle = await app.schedule(patient)
    await harness.advance(3 * DAY - SECOND / 10)
    await asyncio.sleep(0.3)  # as on a slow machine
    await harness.settle()
    assert await state(handle) == "waiting"
    await harness.advance(SECOND / 10)
    assert await state(handle) == "succeeded"


async def test_deadlines_come_in_order_and_each_at_its_own_time(app, starts, harness):
    await app.schedule("note", "late", delay=300)
    await app.schedule("note", "early", at=NEW_YEAR + 100 * SECOND)
    await app.schedule("note", "first draft", unique_key="k", debounce=150)
    await harness.advance(50)
    await app.schedule("note", "debounced", unique_key="k", debounce=150)
    await harness.advance(NEW_YEAR + HOUR)
    assert starts == [("early", 100), ("debounced", 200), ("late", 300)]
    assert await harness.now() - (NEW_YEAR + HOUR) < SECOND
    with pytest.raises(InvalidArgument, match="cannot go back"):
        await harness.advance(NEW_YEAR)


async def test_retries_and_polls(app, harness):
    checks = []

    def check() -> bool:
        checks.append(True)
        return len(checks) == 4

    @app.handler("stubborn", retry=Retry(delay=HOUR, factor=1, jitter=0))
    async def stubborn(job):
        if job.attempt < 3:
            raise ConnectionError
        await job.poll("ready", check, every=HOUR)

    handle = await app.schedule(stubborn)
    await harness.advance(4 * HOUR)
    assert len(checks) == 3
    await harness.advance(HOUR)
    assert await state(handle) == "succeeded"


async def test_held_jobs_do_not_keep_it_from_settling(app, starts, harness):
    await app.queue("paused").pause()
    await app.queue("resting").pause(until=NEW_YEAR + HOUR)
    unhandled = await app.schedule("unknown")
    hurried = await app.schedule("note", "hurried", queue="paused", start_within=HOUR)
    await app.schedule("note", "rested", queue="resting")
    await harness.settle()
    assert starts == []
    await harness.advance(DAY)
    assert starts == [("rested", 3600)]
    assert await state(unhandled) == "scheduled"
    with pytest.raises(JobCancelled, match="start_within"):
        await hurried.result()


@pytest.mark.parametrize("limit", ["rate", "group_rate"])
async def test_rates(app, bikesched_harness, limit):
    minutes = []

    @app.handler("limited", concurrency=1, **{limit: Rate(2, per=60)})
    async def limited(job):
        minutes.append((await job.now("now")).minute)

    harness = await bikesched_harness(app, start_at=NEW_YEAR)
    await app.schedule_many(limited, [None] * 5, group="g")
    await harness.settle()
    assert minutes == [0, 0]
    await harness.advance(HOUR)
    assert minutes == [0, 0, 1, 1, 2]


async def test_looking_at_a_limit_does_not_clash_with_two_nodes_that_share_it(bikesched_harness):
    started = []
    for queue in "ab":
        node = Bikesched(queues=[queue])

        @node.handler("limited", concurrency=1, rate=Rate(3, per=60))
        async def limited(job):
            started.append(job.payload)

        harness = await bikesched_harness(node)
    for number in range(30):
        await node.schedule(limited, number, queue="ab"[number % 2])
    await harness.advance(HOUR)
    assert sorted(started) == list(range(30))


async def test_a_year_of_a_daily_job(app, bikesched_harness):
    days = []

    @app.handler("daily", recurrence=Daily("03:00"))
    async def daily(job):
        days.append(job.occurrence.due_at)

    harness = await bikesched_harness(app, start_at=NEW_YEAR)
    await harness.advance(365 * DAY)
    assert days == [NEW_YEAR + n * DAY + 3 * HOUR for n in range(365)]


async def test_awaiting_a_result_lets_short_deadlines_pass_and_no_long_one(app, starts, harness):
    @app.handler("flaky", retry=Retry(delay=0.1, factor=1))
    async def flaky(job):
        if job.attempt < 3:
            raise ConnectionError
        return job.attempt

    assert await (await app.schedule(flaky)).result(20) == 3
    distant = await app.schedule("note", delay=HOUR)
    before = await harness.now()
    with pytest.raises(TimeoutError):
        await distant.result(0.3)
    assert await harness.now() - before < SECOND / 10


async def test_a_job_that_never_ends_is_named(app, harness):
    @app.handler("stuck")
    async def stuck(job):
        await asyncio.Event().wait()

    handle = await app.schedule(stuck)
    with pytest.raises(NotSettled, match=rf"job {handle.id} \(stuck\)"):
        await harness.settle(timeout=0.5)
    await handle.cancel()


async def test_two_nodes_share_the_clock_and_settle_together(app, starts, harness, bikesched_harness):
    producer = Bikesched()
    other = await bikesched_harness(producer)
    await producer.schedule("note", "sent", delay=60)
    await other.advance(60)
    assert starts == [("sent", 60)]
