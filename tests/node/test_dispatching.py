"""Races between a node's claims and the notifications that it receives."""

import asyncio
import time

import pytest

from bikesched import DatabaseUnavailable
from bikesched._node.dispatch.lanes import Lanes
from tests.support.nodes import reaches
from tests.support.waiting import until


async def test_recovery_leaves_alone_a_job_that_is_claimed_as_it_is_stored(make_node, monkeypatch):
    monkeypatch.setattr("bikesched._node.services.recovery.RECONNECT_GRACE", 0)
    monkeypatch.setattr("bikesched._node.services.recovery.INTERVAL", 0)
    node, runs = make_node(), []
    await node.start()

    @node.handler("job")
    async def job(job):
        runs.append(job.id)
        await asyncio.sleep(0.004)

    for _ in range(150):
        await (await node.schedule(job)).result(20)
    assert len(runs) == 150


async def test_a_busy_node_forgets_a_cancel_that_was_for_another_nodes_run(make_node):
    first, busy, filled = make_node(), make_node(slots=4), []

    @first.handler("job")
    async def hangs(job):
        await asyncio.Event().wait()

    @busy.handler("filler")
    async def filler(job):
        filled.append(job.id)

    await first.start()
    handle = await first.schedule(hangs)
    await reaches(handle, "running")
    await first.schedule_many("filler", [None] * 20_000, priority=-1)
    await busy.start()
    await until(lambda: len(filled) > 100)
    await handle.cancel()
    await reaches(handle, "cancelled")
    await first.stop()

    @busy.handler("job")
    async def works(job):
        return "done"

    assert await busy.job(handle.id).retry()
    assert await busy.job(handle.id).result(20) == "done"


async def test_a_hold_that_ends_while_the_dispatcher_plans_a_claim_is_not_missed(make_node, db, monkeypatch):
    node = make_node(node_timeout=3600)  # or a heartbeat would wake it
    await node.start()
    handle = await node.schedule("job")
    request, refusals = Lanes.request, []

    def slowly(lanes, want, now, has_room):
        if (made := request(lanes, want, now, has_room)) is None and lanes.next_release(now) < 1:
            refusals.append(time.sleep(0.2))
        return made

    monkeypatch.setattr(Lanes, "request", slowly)
    async with db.transaction():
        await db.execute("SELECT FROM bikesched_jobs FOR UPDATE")

        @node.handler("job")
        async def job(job): ...

        await until(lambda: len(refusals) >= 5)
    await reaches(handle, "succeeded")


async def test_a_delay_counts_from_the_call_and_not_from_the_callers_commit(node, db):
    @node.handler("job")
    async def job(job): ...

    async with db.transaction():
        handle = await node.schedule(job, delay=3, connection=db)
        await db.execute("SELECT pg_sleep(3)")
    await handle.result(2.5)


@pytest.mark.parametrize("fault", ["cut", "freeze"])
async def test_each_call_waits_its_own_statement_timeout_however_many_wait(proxy, make_node, fault):
    async def time_to_fail(after, call):
        await asyncio.sleep(after)
        started = time.monotonic()
        with pytest.raises(DatabaseUnavailable):
            await call()
        return time.monotonic() - started

    async with make_node(proxy.dsn, work=False, statement_timeout=1.5) as node:
        getattr(proxy, fault)()
        calls = [node.admin.counts, lambda: node.schedule("job")] * 20
        waits = await asyncio.gather(*(time_to_fail(n / 30, call) for n, call in enumerate(calls)))
    assert 1.2 < min(waits) <= max(waits) < 6


async def test_a_due_job_that_plain_sql_moves_to_another_queue_runs_there(make_node, db):
    node = make_node(queues=["served"])

    @node.handler("job")
    async def job(job):
        return job.queue

    await node.start()
    handle = await node.schedule(job, queue="neglected")
    await db.execute("UPDATE bikesched_jobs SET queue = 'served', priority = 5")
    assert await handle.result(20) == "served"


async def test_a_job_that_its_own_node_stores_and_may_not_claim_is_announced(make_node, db):
    node, go_on = make_node(), asyncio.Event()

    @node.handler("job")
    async def job(job):
        await go_on.wait()

    await node.start()
    first = await node.schedule(job)
    await reaches(first, "running")
    await db.execute("UPDATE bikesched_handlers SET concurrency = 1")  # as a later node would declare it
    second = await node.schedule(job)
    assert (await second.info()).state == "scheduled"
    go_on.set()
    await reaches(second, "succeeded")


async def test_a_node_that_has_just_started_keeps_the_order(make_node, producer):
    node, started = make_node(slots=1), []

    @node.handler("job")
    async def job(job):
        started.append(job.payload)

    first = await producer.schedule("job", "first")
    second = await producer.schedule("job", "second", group="g")  # its permit is announced while the node starts
    await node.start()
    await asyncio.gather(first.result(20), second.result(20))
    assert started == ["first", "second"]
