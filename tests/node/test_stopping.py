"""`stop()` always returns, and never costs a job an attempt."""

import asyncio
import threading
from contextlib import asynccontextmanager, suppress

import pytest

from bikesched import UsageError
from tests.node.worker import handlers, round_trip, start_worker
from tests.support.nodes import ONCE
from tests.support.waiting import until

JOBS = "SELECT state, attempt, error FROM bikesched_jobs ORDER BY id"
HANDED_BACK = ("scheduled", 1, None)


async def jobs(db):
    return [tuple(row) for row in await db.fetch(JOBS)]


async def test_running_handlers_finish_and_nothing_more_is_claimed(make_node, db):
    node, began, gate = make_node(slots=1, shutdown_timeout=20), asyncio.Event(), asyncio.Event()

    @node.handler("slow")
    async def slow(job):
        began.set()
        await gate.wait()
        await node.schedule(slow)

    await asyncio.create_task(node.start())
    await node.schedule_many(slow, [1, 2])
    await began.wait()
    asyncio.get_running_loop().call_later(0.1, gate.set)
    await asyncio.gather(node.stop(), node.stop())
    assert await jobs(db) == [("succeeded", 1, None), HANDED_BACK, HANDED_BACK]
    with pytest.raises(UsageError, match="not started"):
        await node.schedule(slow)


async def test_a_job_with_steps_moves_to_another_node_at_its_next_step(make_node):
    nodes, ran, gate = [make_node(shutdown_timeout=60), make_node()], [], asyncio.Event()
    for n, node in enumerate(nodes):

        @node.handler("steps", retry=ONCE)
        async def steps(job, n=n):
            async def note(step):
                ran.append((step, n))
                await gate.wait()

            await job.step("first", note, "first")
            await job.step("second", note, "second")

    await nodes[0].start()
    job_id = (await nodes[0].schedule("steps")).id
    await until(lambda: ran)
    await nodes[1].start()
    asyncio.get_running_loop().call_later(0.1, gate.set)
    await nodes[0].stop()
    await nodes[1].job(job_id).result(20)
    assert ran == [("first", 0), ("second", 1)]


async def test_after_shutdown_timeout_the_rest_is_handed_back_whether_it_obeys_or_not(make_node, db):
    node, began, let_go = make_node(shutdown_timeout=0.05), [], asyncio.Event()

    @node.handler("long", retry=ONCE)
    async def long(job):
        began.append(asyncio.current_task())
        while not let_go.is_set():
            with suppress(*[asyncio.CancelledError] * job.payload):
                await let_go.wait()

    await node.start()
    await node.schedule_many(long, [False, True])
    await until(lambda: len(began) == 2)
    await asyncio.wait_for(node.stop(), 15)
    assert [task.done() for task in began] == [True, False]
    let_go.set()
    await asyncio.wait(began)
    assert await jobs(db) == [HANDED_BACK] * 2


async def test_it_returns_when_the_database_is_silent_and_the_resources_hang(proxy, make_node, caplog):
    @asynccontextmanager
    async def resources():
        yield
        await asyncio.Event().wait()

    node = make_node(proxy.dsn, resources=resources)
    await node.start()
    proxy.freeze()
    await asyncio.wait_for(node.stop(), 20)
    assert "out of the database's reach" in caplog.text
    assert "resources did not close" in caplog.text


async def test_it_leaves_no_task_thread_connection_or_row(make_node, db):
    node, tasks = make_node(), asyncio.all_tasks()
    node.include(handlers)
    await node.stop()
    async with node:
        await round_trip(node)
    assert asyncio.all_tasks() == tasks
    assert await db.fetchval("SELECT count(*) FROM bikesched_nodes WHERE NOT stopped") == 0
    await until(lambda: all(thread.name != "bikesched-heartbeat" for thread in threading.enumerate()))
    await until(lambda: db.fetchval("SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = current_database()"))


async def test_a_loop_that_ends_without_stop_hands_its_jobs_back(make_node, db):
    async def forgetful_program():
        node, began = make_node(), asyncio.Event()

        @node.handler("long", retry=ONCE)
        async def long(job):
            began.set()
            await asyncio.Event().wait()

        await node.start()
        await node.schedule(long)
        await began.wait()

    await asyncio.to_thread(asyncio.run, forgetful_program())
    assert await jobs(db) == [HANDED_BACK]


async def test_sigterm_in_the_middle_of_a_job_hands_it_back(spawn, dsn, db, make_node):
    worker = await start_worker(spawn, dsn, shutdown_timeout=0.05)
    async with make_node(work=False) as node:
        await node.schedule("hang")
    await worker.wait_for_output("hanging")
    worker.terminate()
    assert await worker.wait() == 0
    assert await jobs(db) == [HANDED_BACK]
