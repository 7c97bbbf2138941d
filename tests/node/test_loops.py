"""One module-level instance, across event loops, threads and forks."""

import asyncio
import signal

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from bikesched import Bikesched, JobCancelled, UsageError
from tests.node.worker import handlers, round_trip

bikesched = Bikesched()
bikesched.include(handlers)

FORKING = """
import asyncio, multiprocessing
from bikesched import Bikesched
from tests.node.worker import handlers, round_trip

bikesched = Bikesched(poll_interval=3600)
bikesched.include(handlers)

async def child():
    async with bikesched:
        await round_trip(bikesched)

async def parent():
    async with bikesched:
        await round_trip(bikesched)
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=lambda: asyncio.run(child())) for _ in range(2)]
        for process in children:
            process.start()
        for process in children:
            await asyncio.to_thread(process.join)
            assert process.exitcode == 0
        await round_trip(bikesched)

asyncio.run(parent())
"""


@pytest.fixture(autouse=True)
def _database(dsn, monkeypatch):
    monkeypatch.setenv("BIKESCHED_DSN", dsn)


@pytest.mark.parametrize("turn", [1, 2])
async def test_it_works_on_each_tests_loop_and_installs_no_signal_handler(turn):
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    async with bikesched:
        await round_trip(bikesched)
        assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


def test_it_works_under_fastapis_test_client():
    app = FastAPI(lifespan=bikesched.lifespan)

    @app.get("/")
    async def echo() -> object:
        return await (await bikesched.schedule("echo", 5)).result(20)

    for _ in range(2):
        with TestClient(app) as client:
            assert client.get("/").json() == 5


async def test_use_from_another_loop_says_so():
    async with bikesched:
        for call in (bikesched.schedule("echo"), bikesched.stop()):
            with pytest.raises(UsageError, match="event loop"):
                await asyncio.to_thread(asyncio.run, call)
        await round_trip(bikesched)


async def test_forked_children_start_their_own_nodes_and_leave_the_parents_alone(spawn, db):
    process = spawn("-W", "ignore::DeprecationWarning", "-c", FORKING)
    assert (await process.wait(60), process.output) == (0, "")
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE state = 'succeeded'") == 4


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
async def test_it_works_on_a_loop_with_eager_tasks(make_node):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    node, undone = make_node(), []

    async def same(value: int) -> int:
        return value

    @node.handler("job")
    async def job(job):
        if job.payload % 2:
            await asyncio.gather(*(job.step(name, same, job.payload, compensate=undone.append) for name in "ab"))
            await job.sleep("replay", 0.01)
        if job.payload == 1:
            await job.cancel()
        return job.payload

    await node.start()
    handles = await node.schedule_many(job, range(200))
    results = await asyncio.gather(*(handle.result(20) for handle in handles), return_exceptions=True)
    assert isinstance(results.pop(1), JobCancelled)
    assert results == [0, *range(2, 200)]
    assert undone == [1, 1]


RAW_FORKING = """
import ctypes, os, signal, time
from bikesched import Bikesched

bikesched = Bikesched(work=False)
bikesched.sync.schedule("before")
time.sleep(0.3)  # for its thread to fall idle, holding no lock
for _ in range(2):
    if not ctypes.PyDLL(None).fork():
        signal.alarm(20)
        os.write(1, f"{bikesched.sync.schedule('after').id}\\n".encode())
        os._exit(0)
os.wait(), os.wait()
"""


async def test_a_fork_that_calls_no_hook_as_in_uwsgi_schedules_with_ids_of_its_own(spawn):
    process = spawn("-c", RAW_FORKING)
    await process.wait(60)
    assert len({line[-12:] for line in process.output.split()}) == 2, process.output
