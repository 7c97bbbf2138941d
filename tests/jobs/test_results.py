"""Waiting for results, in any process."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from decimal import Decimal
from uuid import uuid4

import pytest

from bikesched import JobFailed, JobNotFound, TypedJob, UsageError
from tests.node.worker import handlers, round_trip, start_worker


@dataclass
class Price:
    amount: Decimal


async def test_results_come_from_another_process_without_a_poll(make_node, spawn, dsn):
    async with make_node(work=False) as node:
        handles = await node.schedule_many("echo", range(300))
        results = asyncio.gather(*(handle.result(60) for handle in [*handles, handles[0]]))
        priced = await node.schedule("echo", {"amount": "1.10"})
        await start_worker(spawn, dsn)
        assert await results == [*range(300), 0]
        assert await node.job(str(priced.id), TypedJob("echo", None, Price)).result(20) == Price(Decimal("1.10"))
        assert await node.job(priced.id).result(0) == {"amount": "1.10"}


async def test_a_caller_who_gives_up_disturbs_neither_the_job_nor_other_callers(node):
    handle = await node.schedule("later")
    patient, cancelled = asyncio.create_task(handle.result()), asyncio.create_task(handle.result())
    for timeout in (0, 0.05):
        with pytest.raises(TimeoutError, match=str(handle.id)):
            await handle.result(timeout)
    cancelled.cancel()

    @node.handler("later")
    async def later(job):
        return 5

    assert await patient == 5


async def test_an_unknown_job_is_not_found(node):
    handle = node.job(uuid4())
    for call in (handle.result, handle.info, handle.cancel, handle.retry):
        with pytest.raises(JobNotFound, match=str(handle.id)):
            await call()


async def test_waiting_for_a_result_inside_a_handler_is_refused(node):
    @node.handler("outer")
    async def outer(job):
        await (await node.schedule("inner")).result()

    with pytest.raises(JobFailed, match=r"job\.call"):
        await (await node.schedule(outer)).result(20)


async def test_results_arrive_while_the_resources_open_and_close(node, make_node):
    @asynccontextmanager
    async def resources():
        await round_trip(waiting)
        yield
        await round_trip(waiting)

    node.include(handlers)
    waiting = make_node(resources=resources, shutdown_timeout=20)
    await waiting.start()
    await waiting.stop()


async def test_stop_gives_waiting_callers_the_last_results_and_the_rest_an_error(make_node):
    node, began, gate = make_node(shutdown_timeout=20), asyncio.Event(), asyncio.Event()

    @node.handler("last")
    async def last(job):
        began.set()
        await gate.wait()
        return "done"

    await node.start()
    finishing, never = [asyncio.create_task((await node.schedule(name)).result()) for name in ("last", "unhandled")]
    await began.wait()
    asyncio.get_running_loop().call_later(0.1, gate.set)
    await node.stop()
    assert await finishing == "done"
    with pytest.raises(UsageError, match="stopped"):
        await never
