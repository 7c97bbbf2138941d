"""Handlers that are a plain `def`."""

import asyncio
import threading
from contextlib import contextmanager
from datetime import timedelta

import pytest

from bikesched import (
    Bikesched,
    BlockingJob,
    Cron,
    JobCancelled,
    JobFailed,
    Suspended,
    WrongType,
    current_step,
)
from bikesched._run import blocking_handlers
from bikesched.testing import Harness
from tests.support.nodes import ONCE, QUICK, reaches
from tests.support.waiting import until


async def test_it_runs_in_a_thread_with_the_attributes_a_stable_key_and_progress(node):
    keys = []

    @node.handler("double", retry=QUICK)
    def double(job: BlockingJob[int]) -> tuple[int, str, int]:
        assert threading.current_thread() is not threading.main_thread()
        keys.append(current_step().key)
        if job.attempt == 1:
            raise ValueError("once")
        job.progress(1, 2, "half")
        assert node.sync.job(job.id).info().progress.message == "half"
        return job.payload * 2, job.reference, current_step().attempt

    assert await (await node.schedule(double, 4, reference="r")).result(20) == (8, "r", 2)
    assert keys[0] == keys[1]


async def test_a_step_or_a_wait_fails_the_job_at_once_and_says_why(node):
    @node.handler("tries")
    def tries(job):
        getattr(job, job.payload)("name", 1)

    for method in ("step", "sleep", "spawn"):
        handle = await node.schedule(tries, method)
        with pytest.raises(JobFailed, match=f"job.{method} needs an `async def` handler"):
            await handle.result(20)
        assert (await handle.info()).attempt == 1


def test_what_cannot_work_is_refused_when_it_is_declared():
    def generator(job):
        yield

    with pytest.raises(WrongType, match="generator"):
        Bikesched().handler("x")(generator)
    with pytest.raises(WrongType, match="middleware must be an async function"):
        Bikesched().middleware(lambda job, call_next: None)


async def test_it_can_postpone_and_cancel_its_job(node):
    attempts = []

    @node.handler("waver")
    def waver(job):
        attempts.append(job.attempt)
        if len(attempts) == 1:
            job.postpone(0.01)
        job.cancel("no need")

    with pytest.raises(JobCancelled, match="no need"):
        await (await node.schedule(waver, None)).result(20)
    assert attempts == [1, 1]


async def test_a_cancel_ends_it_at_its_next_progress(node):
    seen = []

    @node.handler("loop")
    def loop(job):
        seen.append("began")
        try:
            while True:
                job.progress(0, None)
        except Suspended:
            seen.append("ended")
            raise

    handle = await node.schedule(loop, None)
    await until(lambda: seen)
    await handle.cancel()
    await reaches(handle, "cancelled")
    assert seen == ["began", "ended"]


async def test_a_result_counts_for_as_long_again_as_the_timeout(node, gate):
    @node.handler("late", run_timeout=0.6, retry=ONCE)
    def late(job):
        gate.wait(0.7)
        return "done"

    assert await (await node.schedule(late, None)).result(20) == "done"


async def test_no_further_attempt_starts_beside_an_abandoned_thread(node, gate, monkeypatch):
    monkeypatch.setattr(blocking_handlers, "GRACE", 0.01)
    calls = []

    @node.handler("stuck", run_timeout=0.1, retry=QUICK)
    def stuck(job):
        calls.append(job.attempt)
        gate.wait()

    with pytest.raises(JobFailed, match="run_timeout"):
        await (await node.schedule(stuck, None)).result(20)
    assert len(calls) == 1
    assert "1 abandoned thread" in (await node.health()).reasons[0]


async def keeps_its_place(node, first, calls):
    async def abandoned():
        return (await node.health()).reasons

    await until(abandoned)
    await asyncio.sleep(0.2)  # time for a wrong start
    assert (calls, (await first.info()).state) == ([1], "running")


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
@pytest.mark.parametrize("key", [None, "unique"])
async def test_a_limit_or_a_unique_key_counts_a_thread_until_it_ends(node, gate, monkeypatch, ending, key):
    monkeypatch.setattr(blocking_handlers, "GRACE", 0.01)
    calls = []

    @node.handler("one", concurrency=None if key else 1, retry=ONCE)
    def one(job):
        calls.append(job.payload)
        gate.wait()

    first = await node.schedule(one, 1, unique_key=key, run_timeout=0.1 if ending == "failed" else None)
    await until(lambda: calls)
    second = await node.schedule(one, 2, unique_key=key)
    if ending == "cancelled":
        await first.cancel()
    await keeps_its_place(node, first, calls)
    gate.set()
    await second.result(20)
    assert (await first.info()).state == ending


@pytest.mark.parametrize("forced", [False, True])
async def test_a_cancelled_job_keeps_its_place_until_the_thread_of_its_step_ends(node, gate, forced):
    calls = []

    @node.handler("one", concurrency=1)
    async def one(job):
        await job.step("wait", lambda: calls.append(job.payload) or gate.wait())

    first, second = await node.schedule_many(one, [1, 2])
    await until(lambda: calls)
    await first.cancel()
    await keeps_its_place(node, first, calls)
    if forced:
        await first.cancel(compensate=False)
        await reaches(first, "cancelled")
    gate.set()
    await second.result(20)
    await reaches(first, "cancelled")


async def test_its_key_changes_only_in_a_retry_with_new_keys(node):
    keys = []
    node.handler("pay", retry=ONCE)(lambda job: keys.append(current_step().key) or 1 / 0)
    handle = await node.schedule("pay", None)
    for new_keys in (False, True, False, True):
        await reaches(handle, "failed")
        assert await handle.retry(new_keys=new_keys)
    await reaches(handle, "failed")
    assert [keys.index(key) for key in keys] == [0, 0, 2, 2, 4]


async def test_a_cancel_without_compensation_frees_the_place_of_a_thread(node, gate):
    began = []
    node.handler("one", concurrency=1)(lambda job: began.append(1) or gate.wait())
    handle = await node.schedule("one", None)
    await until(lambda: began)
    await handle.cancel(compensate=False)
    await reaches(handle, "cancelled")


async def test_failure_handlers_and_wrappers_run_in_the_thread(node):
    seen = []

    @node.wrap_blocking
    @contextmanager
    def around():
        seen.append(("enter", threading.get_ident()))
        try:
            yield
        except ValueError:
            seen.append(("swallow", threading.get_ident()))

    @node.handler("bad", retry=ONCE)
    def bad(job):
        seen.append(("handler", threading.get_ident()))
        raise ValueError("no")

    @node.on_failure(bad)
    def report(job, error):
        seen.append((f"{job.payload} {error} {current_step().attempt}", threading.get_ident()))

    with pytest.raises(JobFailed, match="ValueError: no"):
        await (await node.schedule(bad, 7)).result(20)
    assert [what for what, _ in seen] == ["enter", "handler", "swallow", "enter", "7 ValueError: no 1"]
    assert len({thread for _, thread in seen[:3]}) == 1


async def test_it_recurs_in_the_harness(dsn):
    app, ticks = Bikesched(threads=1), []
    app.handler("tick", recurrence=Cron("* * * * *"))(lambda job: ticks.append(job.occurrence))
    async with Harness(app, dsn=dsn) as harness:
        await harness.settle()
        ticks.clear()
        await harness.advance(timedelta(minutes=3))
    assert len(ticks) == 3
    assert None not in ticks


async def test_a_job_that_an_async_version_began_is_held_and_not_run_again(dsn):
    old, new, calls = Bikesched(), Bikesched(), []

    @old.handler("pay")
    async def pay(job):
        await job.step("charge", calls.append, "old")
        await job.sleep("pause", 60)

    new.handler("pay")(lambda job: calls.append("new"))
    async with Harness(old, dsn=dsn) as harness:
        await old.schedule(pay, None)
        await harness.settle()
        await harness.deploy(new)
        await harness.advance(61)
        assert len(await harness.held()) == 1
    assert calls == ["old"]
