"""`RetryAfter`, and what a handler's rates count."""

import pickle
from datetime import UTC, datetime, timedelta

import pytest

from bikesched import Bikesched, InvalidArgument, Limit, Rate, Retry, RetryAfter, current_step
from bikesched._store.session import Session
from tests.support.nodes import ONCE

START = datetime(2031, 1, 1, tzinfo=UTC)
PROVIDER = Limit("provider", concurrency=5)


@pytest.fixture
def app():
    return Bikesched(poll_interval=3600)


@pytest.fixture
async def harness(app, bikesched_harness):
    return await bikesched_harness(app, start_at=START)


async def elapsed(harness, unit):
    return int((await harness.now() - START).total_seconds() // unit)


@pytest.mark.parametrize("where", ["step", "compensable step", "handler"])
async def test_it_uses_no_attempt_until_they_have_come_for_a_day(app, harness, where):
    tries, undo = [], print if where == "compensable step" else None

    async def refused(attempt=None) -> None:
        tries.append((await elapsed(harness, 3600), attempt or current_step().attempt))
        raise RetryAfter(timedelta(hours=10) if len(tries) > 1 else START + timedelta(hours=5))

    @app.handler("job", retry=Retry(attempts=2))
    async def ask(job):
        await (refused(job.attempt) if where == "handler" else job.step("ask", refused, compensate=undo))

    handle = await app.schedule(ask)
    await harness.advance(timedelta(days=2))
    assert tries == [(0, 1), (5, 1), (15, 1), (25, 1), (35, 2)]
    assert (await handle.info()).state == "failed"
    await handle.retry()
    await harness.advance(timedelta(hours=11))
    assert tries[5:] == [(48, 1), (58, 1)]


async def test_a_job_that_gets_on_between_them_never_uses_an_attempt(app, harness):
    refused = set()

    @app.handler("job", retry=ONCE)
    async def daily(job):
        for day in range(3):
            await job.sleep(str(day), timedelta(days=2))
            if day not in refused:
                refused.add(day)
                raise ExceptionGroup("", [RetryAfter(1), RetryAfter(-1)])

    handle = await app.schedule(daily)
    await harness.advance(timedelta(days=7))
    assert (await handle.info()).state == "succeeded"


async def test_a_wait_while_it_is_handled_does_not_hold_the_job(app, harness):
    @app.handler("job")
    async def careful(job):
        try:
            if await harness.now() < START + timedelta(seconds=30):
                raise RetryAfter(10)
        except RetryAfter:
            await job.sleep("cool down", 25)
            raise
        await job.step("go on", int)

    handle = await app.schedule(careful)
    await harness.advance(60)
    assert (await handle.info()).state == "succeeded"


async def test_a_pause_holds_back_every_step_of_that_limit(app, harness):
    calls = []

    async def call(key) -> None:
        calls.append((key, await elapsed(harness, 30)))
        if len(calls) == 1:
            raise RetryAfter(30, pause=PROVIDER.of(key))

    @app.handler("job", retry=ONCE)
    async def ask(job):
        await job.step("ask", call, job.payload, limits=PROVIDER.of(job.payload))

    for key in "aab":
        await app.schedule(ask, key)
        await harness.settle()
    await harness.advance(31)
    assert calls == [("a", 0), ("b", 0), ("a", 1), ("a", 1)]


def test_it_checks_its_arguments_and_crosses_processes():
    copy = pickle.loads(pickle.dumps(RetryAfter(timedelta(minutes=1), pause=PROVIDER)))
    assert (copy.after, copy.pause) == (60, PROVIDER)
    for after, pause in [("soon", None), (datetime(2031, 1, 1), None), (1, "provider")]:
        with pytest.raises(InvalidArgument, match=r"duration|pause"):
            RetryAfter(after, pause=pause)


@pytest.mark.parametrize("limits", ["rate", "group_rate", "rate fair", "group_rate fair"])
async def test_a_rate_counts_every_attempt_and_postponed_run_but_no_resumption(app, bikesched_harness, limits):
    runs = []
    options = {limits.split()[0]: Rate(1, per=3600), "fair": "fair" in limits}

    @app.handler("job", retry=Retry(attempts=2, delay=1), group_concurrency=1, **options)
    async def trouble(job):
        runs.append((job.payload, await elapsed(harness, 3600)))
        await job.sleep("nap", 60)
        if len(runs) == 2:
            await job.postpone(1)
        elif len(runs) == 3:
            raise RetryAfter(1)
        elif job.payload == "troubled" and job.attempt == 1:
            raise ConnectionError

    harness = await bikesched_harness(app, start_at=START)
    await app.schedule_many(trouble, ["troubled", "next"], group="g")
    await harness.advance(timedelta(hours=6))
    assert runs == [*(("troubled", hour) for hour in (0, 0, 1, 2, 3)), ("next", 4), ("next", 4)]


@pytest.mark.parametrize("limit", ["rate", "group_rate"])
async def test_no_rate_holds_back_unwinding_but_a_retry_by_hand_counts(app, bikesched_harness, limit):
    undone = []

    @app.handler("job", retry=Retry(delay=1), **{limit: Rate(1, per=3600)})
    async def book(job):
        await job.step("book", int, compensate=undone.append)
        raise ConnectionError

    harness = await bikesched_harness(app, start_at=START)
    handle = await app.schedule(book, group="g")
    await harness.advance(60)
    await handle.cancel()
    await harness.settle()
    assert undone == [0]
    await handle.retry()
    await harness.advance(60)
    assert ((info := await handle.info()).state, info.attempt) == ("scheduled", 1)
    await harness.advance(3600)
    assert (await handle.info()).attempt == 2


async def test_a_statement_that_comes_to_a_rate_without_checking_the_clock_is_sent_again(node, monkeypatch):
    monkeypatch.setattr(Session, "checking_clock", lambda session: session)
    refusals, remember = [], Session.remember_to_check_clock
    monkeypatch.setattr(Session, "remember_to_check_clock", lambda session: refusals.append(1) or remember(session))

    @node.handler("job", rate=Rate(100))
    async def nothing(job): ...

    for _ in range(10):
        await (await node.schedule(nothing)).result(20)
    assert 1 <= len(refusals) <= 4


async def test_a_provider_that_keeps_saying_now_gets_a_pause(app, harness):
    tries = []

    @app.handler("job")
    async def ask(job):
        tries.append(await elapsed(harness, 1))
        raise RetryAfter(20 if len(tries) == 1 else 0)

    await app.schedule("job")
    await harness.advance(22.5)
    assert tries == [0, 20, 21, 22]
