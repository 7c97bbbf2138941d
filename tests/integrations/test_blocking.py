"""bikesched.sync: from a thread of a started app, alone in a script, and across a fork."""

import asyncio
import inspect
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

import bikesched as package
from bikesched import Bikesched, FixedRate, InvalidArgument, Job, JobCancelled, TypedJob, UsageError, WrongType

DOUBLE = TypedJob("double", int, int)


@pytest.fixture
async def worker(node):
    @node.handler(DOUBLE)
    async def double(job: Job[int]) -> int:
        return job.payload * 2

    @node.handler("await")
    async def wait(job):
        return await job.wait_for_event("go", "go", "key")

    return node


@pytest.fixture
def alone(dsn):
    bikesched = Bikesched(dsn)
    yield bikesched
    bikesched.sync.stop()


@pytest.mark.parametrize("started", [True, False])
async def test_everything_blocks_in_a_thread(worker, alone, started):
    sync = (worker if started else alone).sync

    def use():
        handle = sync.schedule(DOUBLE, 2, idempotency_key="k")
        assert (handle.result(20), handle.created, handle.info().state) == (4, True, "succeeded")
        assert not sync.schedule(DOUBLE, 2, idempotency_key="k").created
        assert sync.job(str(handle.id), DOUBLE).result() == 4
        assert [each.result(20) for each in sync.schedule_many(DOUBLE, iter([1, 3]))] == [2, 6]

        waiting = sync.schedule("await")
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        sync.publish("go", "key", "now")
        assert [info.state for info in waiting.watch()][-1] == "succeeded"

        sync.queue("default").pause()
        held = sync.schedule(DOUBLE, 5)
        assert held.cancel("enough")
        with pytest.raises(JobCancelled, match="enough"):
            held.result(20)
        sync.queue("default").resume()
        assert held.retry()
        assert held.result(20) == 10

        assert sync.admin.counts()["succeeded"] == 5
        sync.recurring("tick").set(DOUBLE, FixedRate(3600), 1)
        assert sync.recurring("tick").info().id == "tick"
        assert sync.health().ok

    await asyncio.to_thread(use)


@pytest.mark.parametrize("name", ["Admin", "Queue", "Recurring", "Handle"])
def test_no_async_method_lacks_its_blocking_face(name):
    original = getattr(package, "JobHandle" if name == "Handle" else name)
    methods = {name for name, _ in inspect.getmembers(original, inspect.isfunction) if not name.startswith("_")}
    assert methods
    assert methods <= set(dir(getattr(package, f"Blocking{name}")))


async def test_on_the_loops_own_thread_it_raises(worker, db):
    with pytest.raises(UsageError, match=r"leave out \.sync"):
        worker.sync.schedule(DOUBLE, 1)
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 0


def test_wrong_arguments_raise_at_the_call(alone):
    with pytest.raises(WrongType, match="bikesched_schedule"):
        alone.sync.schedule(DOUBLE, 1, connection=object())
    with pytest.raises(InvalidArgument, match="delay"):
        alone.sync.schedule(DOUBLE, 1, delay=-1)
    with pytest.raises(InvalidArgument, match="name"):
        alone.sync.queue("")


def test_hooks_see_the_callers_context_and_payloads_are_drawn_in_its_thread(alone):
    request = ContextVar("request")
    alone.on_schedule(lambda name: {"request": request.get()})
    request.set("r1")
    threads = []
    [handle] = alone.sync.schedule_many(DOUBLE, (threads.append(threading.get_ident()) or 1 for _ in range(1)))
    assert handle.info().metadata == {"request": "r1"}
    assert threads == [threading.get_ident()]


async def test_first_use_runs_no_jobs_and_leaves_the_app_free_to_start(alone, db):
    @alone.handler("double")
    async def double(job: Job[int]) -> int:
        return job.payload * 2

    with ThreadPoolExecutor(8) as threads:
        handles = list(threads.map(lambda n: alone.sync.schedule(double, n), range(8)))
    assert await db.fetchval("SELECT count(*) FROM bikesched_nodes WHERE NOT stopped") == 0
    async with alone:
        assert await asyncio.to_thread(handles[3].result, 20) == 6
    assert handles[3].info().state == "succeeded"


def test_a_failed_first_use_is_tried_again(proxy):
    bikesched = Bikesched(proxy.dsn, statement_timeout=1)
    proxy.cut()
    assert not bikesched.sync.health().ok
    proxy.restore()
    assert bikesched.sync.schedule("a").created
    bikesched.sync.stop()


def test_a_call_never_hangs_on_a_loop_that_does_not_run(dsn):
    bikesched = Bikesched(dsn, work=False)
    with asyncio.Runner() as runner:
        runner.run(bikesched.start())
        with pytest.raises(UsageError, match="stopped during this call"):
            bikesched.sync.job("0" * 32).info()
        runner.run(bikesched.stop())


SCRIPT = """
import os, sys
from bikesched import Bikesched, Job
bikesched = Bikesched()

@bikesched.handler("double")
async def double(job: Job[int]) -> int:
    return await job.step("double", lambda: job.payload * 2)
"""


@pytest.mark.parametrize("start", ["", "bikesched.sync.start()"])
async def test_a_script_exits_cleanly_without_stop(spawn, dsn, db, start):
    wait = ".result(20)" if start else ".info().state"
    source = f"{SCRIPT}\n{start}\nprint(bikesched.sync.schedule(double, 2){wait})"
    script = spawn("-c", source, env={"BIKESCHED_DSN": dsn, "PYTHONDEVMODE": "1", "PYTHONASYNCIODEBUG": None})
    assert await script.wait(60) == 0
    lines = [line for line in script.output.splitlines() if not line.startswith("Executing <")]  # slow under load
    assert lines == ["4" if start else "scheduled"]
    assert await db.fetchval("SELECT count(*) FROM bikesched_nodes WHERE NOT dead") == 0


FORKING = """
first = bikesched.sync.schedule(double, 0)
first.result(60)
for n in (1, 2):
    if (child := os.fork()) == 0:
        import gc; gc.collect()
        assert bikesched.sync.schedule(double, n).result(20) == 2 * n and first.result() == 0
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
print("parent", bikesched.sync.schedule(double, 3).result(8))
"""


async def test_forked_children_connect_anew_and_leave_the_parents_connections_alone(worker, spawn, dsn):
    script = spawn("-c", SCRIPT + FORKING, env={"BIKESCHED_DSN": dsn, "PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert await script.wait(60) == 0
    assert script.output == "parent 6\n"


async def test_a_script_on_an_embedded_server_exits_cleanly(spawn):
    source = "import sys, bikesched as b; print(b.Bikesched(b.Embedded(sys.argv[1])).sync.schedule('a').created)"
    with tempfile.TemporaryDirectory() as folder:
        script = spawn("-c", source, folder)
        assert (await script.wait(60), script.output) == (0, "True\n")
