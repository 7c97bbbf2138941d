"""Handlers in modules, resources, progress, middleware, observers and metadata."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from bikesched import BikeschedError, EventPublished, Handlers, Job, JobScheduled, RunEnded, StepEnded
from tests.support.nodes import QUICK
from tests.support.waiting import until


async def test_included_handlers_run_and_a_name_is_taken_once(node):
    mail, other = Handlers(), Handlers()

    @mail.handler("send")
    async def send(job: Job[str]) -> str:
        return job.payload.upper()

    @other.handler("send")
    async def rival(job): ...

    node.include(mail)
    assert await (await node.schedule(send, "hi")).result(20) == "HI"
    with pytest.raises(BikeschedError, match="send"):
        node.include(other)


async def test_resources_are_open_from_start_until_the_last_handler_has_ended(make_node):
    log, entered = [], asyncio.Event()

    @asynccontextmanager
    async def resources():
        log.append("open")
        yield "client"
        log.append("close")

    node = make_node(resources=resources, shutdown_timeout=20)

    @node.handler("use")
    async def use(job):
        entered.set()

        async def stopping():
            return not await node.health()

        await until(stopping)
        log.append(job.resources)

    async with node:
        await node.schedule(use)
        await entered.wait()
    assert log == ["open", "client", "close"]


async def test_resources_that_cannot_open_fail_the_start_and_it_can_be_tried_again(make_node):
    failures = [OSError("no mail server")]

    @asynccontextmanager
    async def resources():
        if failures:
            raise failures.pop()
        yield

    node = make_node(resources=resources)
    with pytest.raises(OSError, match="no mail server"):
        await node.start()
    await node.start()
    assert await node.health()


async def test_watch_gives_the_present_state_then_each_progress_on_another_node(node, make_node):
    seen = asyncio.Semaphore(0)

    @node.handler("count")
    async def count(job):
        for done in (1, 2):
            await job.progress(done, 2, f"item {done}")
            await seen.acquire()

    async with make_node(work=False) as watcher:
        handle, messages = await watcher.schedule("count"), []
        async for info in handle.watch():
            if info.progress and info.progress.message not in messages:
                messages.append(info.progress.message)
                seen.release()
        assert (messages, info.state) == (["item 1", "item 2"], "succeeded")
        assert [info.state async for info in handle.watch()] == ["succeeded"]


async def test_middleware_nests_in_order_and_may_skip(node):
    log = []

    @node.middleware
    async def outer(job, call_next):
        log.append("outer")
        return "skipped" if job.payload == "skip" else await call_next()

    @node.middleware
    async def inner(job, call_next):
        log.append("inner")
        return await call_next() + "!"

    @node.handler("echo")
    async def echo(job):
        return job.payload

    assert await (await node.schedule("echo", "hi")).result(20) == "hi!"
    assert await (await node.schedule("echo", "skip")).result(20) == "skipped"
    assert log == ["outer", "inner", "outer"]


async def test_observers_see_each_change_with_the_live_exception_and_harm_no_job(node):
    records, error = [], ValueError("once")
    node.observe(lambda record: 1 / 0)
    node.observe(records.append)

    @node.handler("flaky", retry=QUICK)
    async def flaky(job):
        await job.step("work", lambda: None)
        if job.attempt == 1:
            raise error
        await job.sleep("rest", 0.2)

    def of(kind):
        return [record for record in records if isinstance(record, kind)]

    handle = await node.schedule(flaky)
    await node.publish("event", "key")
    await handle.result(20)
    await until(lambda: of(RunEnded)[-1].outcome == "succeeded")
    ends = [(end.outcome, end.exception) for end in of(RunEnded)]
    assert ends == [("retrying", error), ("suspended", None), ("succeeded", None)]
    assert [record.job_id for record in of(JobScheduled) + of(StepEnded)] == [handle.id, handle.id]
    assert [record.key for record in of(EventPublished)] == ["key"]


async def test_metadata_joins_the_hooks_and_the_callers_and_hooks_reach_children(node):
    node.on_schedule(lambda name: {"of": name, "who": "hook"})

    @node.handler("child")
    async def child(job):
        return dict(job.metadata)

    @node.handler("parent")
    async def parent(job):
        return [dict(job.metadata), await job.call("child", child, None)]

    result = await (await node.schedule("parent", metadata={"who": "caller"})).result(20)
    assert result == [{"of": "parent", "who": "caller"}, {"of": "child", "who": "hook"}]
