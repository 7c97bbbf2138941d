"""`Bikesched(threads=, processes=)`. Both kinds wait in the same way, so most of these use threads."""

import asyncio
import threading

import anyio.to_thread
import pytest

from bikesched import Stream
from bikesched._node import waiting_slots
from bikesched._run import worker_waits
from tests.blocking import work
from tests.support.nodes import ONCE, QUICK, node_of
from tests.support.waiting import until


async def test_threads_are_bounded_and_waiting_counts_against_no_timeout(make_node, monkeypatch):
    monkeypatch.setattr(worker_waits, "RELEASE_AFTER", 60)
    running, most = [], []

    def occupy():
        running.append(1)
        most.append(len(running))
        threading.Event().wait(0.05)
        running.pop()

    async with make_node(threads=2) as node:

        @node.handler("job", retry=ONCE, run_timeout=0.6)
        async def handler(job):
            await job.step("occupy", occupy, timeout=0.4)

        handles = await node.schedule_many(handler, [None] * 40)
        await asyncio.gather(*(handle.result(20) for handle in handles))
    assert (len(most), max(most)) == (40, 2)


async def test_a_node_claims_no_def_job_without_a_thread_for_it_but_goes_on_with_others(make_node):
    gate, began = threading.Event(), []

    async def other(job):
        pass

    async with make_node(threads=2) as node:
        node.handler("blocks")(lambda job: began.append(1) or gate.wait(20))
        node.handler("other")(other)
        handles = await node.schedule_many("blocks", [None] * 10)
        await until(lambda: len(began) == 2)
        await (await node.schedule("other", None)).result(20)
        assert [(await handle.info()).started_at is not None for handle in handles].count(True) == 2
        gate.set()
        await asyncio.gather(*(handle.result(20) for handle in handles))


@pytest.mark.parametrize("process", [False, True])
async def test_jobs_whose_steps_wait_for_a_worker_go_to_another_node(make_node, tmp_path, process):
    busy, idle, undone = make_node(threads=1, processes=1), make_node(), []

    def declare(node, fn):
        @node.handler("job", retry=ONCE)
        async def handler(job):
            in_process = process and node is busy
            await job.step("work", fn, str(tmp_path / "go"), process=in_process, compensate=undone.append)

    declare(busy, work.wait_for_file)
    declare(idle, len)
    async with busy:
        handles = await busy.schedule_many("job", [None] * 5)
        await until((tmp_path / "go.began").exists, 60)
        await until(lambda: len(node_of(busy).running_jobs()) == 1)
        [held] = node_of(busy).running_jobs()
        async with idle:
            await asyncio.gather(*(handle.result(20) for handle in handles if handle.id != held))
        (tmp_path / "go").touch()
        await busy.job(held).result(20)
        assert [(await handle.info()).steps[0].attempts for handle in handles] == [1] * 5
    assert undone == []


async def test_a_thread_that_cannot_be_started_fails_one_attempt(node, monkeypatch):
    run_sync, refusals = anyio.to_thread.run_sync, [RuntimeError("can't start new thread")]

    async def refuse_once(*args, **options):
        if refusals:
            raise refusals.pop()
        return await run_sync(*args, **options)

    monkeypatch.setattr(anyio.to_thread, "run_sync", refuse_once)
    node.handler("job", retry=QUICK)(lambda job: job.attempt)
    assert await (await node.schedule("job", None)).result(20) == 2


async def test_without_a_bound_no_function_waits_for_another(node):
    barrier = threading.Barrier(30)
    node.handler("meet", retry=ONCE)(lambda job: barrier.wait(20))
    for _ in range(2):  # the second time, threads are used again
        handles = await node.schedule_many("meet", [None] * 30)
        assert sorted([await handle.result(20) for handle in handles]) == list(range(30))


async def test_outcomes_that_are_held_back_are_stored_although_the_next_job_blocks(make_node, monkeypatch):
    monkeypatch.setattr(worker_waits, "RELEASE_AFTER", 60)
    gate, held = threading.Event(), []

    def block_behind_held_outcomes(job):
        if not held and (runs := list(workers._held)):
            held.extend(run.id for run in runs)
            gate.wait(20)

    async with make_node(threads=1) as node:
        workers = node_of(node).worker.dispatcher.slots.workers
        node.handler("job")(block_behind_held_outcomes)
        await node.schedule_many("job", [None] * 300)
        try:
            await until(lambda: held)
            await node.job(held[-1]).result(10)
        finally:
            gate.set()


ITEMS = Stream("items", int)
WAYS_TO_WAIT = {
    "watch": lambda handle: list(handle.watch()),
    "stream": lambda handle: list(handle.stream(ITEMS)),
    "result": lambda handle: handle.result(),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
@pytest.mark.parametrize("in_step", [False, True])
async def test_threads_that_wait_for_jobs_queued_behind_them_leave_room(make_node, producer, way, in_step):
    def wait(_):
        WAYS_TO_WAIT[way]((producer if way == "result" else node).sync.schedule("inner", None))

    async def wait_in_step(job):
        await job.step("wait", wait, None)

    async with make_node(threads=2) as node:
        node.handler("inner")(lambda job: None)
        node.handler("outer", retry=ONCE)(wait_in_step if in_step else wait)
        await asyncio.gather(*(handle.result(20) for handle in await node.schedule_many("outer", [None] * 3)))
        capacity = node_of(node).context.executor.threads.capacity
        await until(lambda: (capacity.size, capacity.free) == (2, 2))


async def test_health_and_the_log_name_slots_that_all_wait_for_other_jobs(make_node, monkeypatch, caplog):
    monkeypatch.setattr(waiting_slots, "REPORT_AFTER", 0)

    async def outer(job):
        async for _ in (await node.schedule("inner", None)).watch():
            pass

    async with make_node(slots=1, node_timeout=3) as node:
        node.handler("inner")(lambda job: None)
        handle = await node.schedule(node.handler("outer")(outer), None)
        await until(lambda: "every slot" in caplog.text)
        assert f"as {handle.id} does" in (await node.health()).reasons[-1]
        await handle.cancel()
        await until(lambda: not node_of(node).context.handle_waits)
        assert "every slot" not in str((await node.health()).reasons)
