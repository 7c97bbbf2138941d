"""Functions with `process=True`."""

import importlib.util
import os
import sys
import threading
import types
from pathlib import Path

import pytest

from bikesched import (
    Bikesched,
    JobFailed,
    Retry,
    SerializationError,
    StepFailed,
    TypedJob,
    WrongType,
)
from bikesched.testing import Harness
from tests.blocking import work
from tests.support.nodes import ONCE, QUICK, node_of, reaches
from tests.support.waiting import until


def alive(pids):
    def runs(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    return [pid for pid in pids if runs(pid)]


async def spinning(path):
    """The pids of `work.spin`, of its keeper and of the processes that it has started."""
    await until(path.exists, 60)
    pids = path.read_text().split()
    assert len(pids) == 4
    return pids


async def error_of(node, fn, *args, **options):
    """The error of a job's only step, and how often it was attempted."""

    @node.handler(name := f"job-{len(node._handlers)}")
    async def handler(job):
        try:
            await job.step("only", fn, *args, process=True, **options)
        except StepFailed as failure:
            return [str(failure.error), failure.error.traceback]

    handle = await node.schedule(name, None)
    return *await handle.result(60), (await handle.info()).steps[0].attempts


async def test_a_decorated_handler_runs_in_the_harness_and_its_exception_keeps_its_type(dsn):
    exceptions = []
    work.app.observe(lambda record: exceptions.append(getattr(record, "exception", None)))
    async with Harness(work.app, dsn=dsn) as harness:
        even = await work.app.schedule(work.halve, work.Size(width=8), reference="order-1")
        odd = await work.app.schedule(work.halve, work.Size(width=7), reference="order-2")
        await harness.settle()
        assert await even.result(1) == work.Size(width=4)
        info = await odd.info()
    assert (info.state, info.attempt, info.progress.message) == ("failed", 1, "order-2")
    assert 'raise Declined("odd", code=51)' in info.error.traceback
    assert [(type(error), error.code) for error in exceptions if error] == [(work.Declined, 51)]


async def test_a_step_has_its_hooks_key_progress_streams_and_log(node, caplog):
    node.on_process_start(work.set_up)
    node.wrap_blocking(work.wrapper)
    keys = []

    @node.handler("job")
    async def handler(job):
        job.wrap_steps(lambda step: keys.append(step.key) or threading.Lock())
        return await job.step("use", work.use_the_step, process=True, timeout=5)

    handle = await node.schedule(handler, None, reference="r")
    assert await handle.result(60) == [keys[0], 1, "r", ["setup", "wrapper"]]
    assert [item.value async for item in handle.stream(work.WORDS)] == ["hello"]
    assert "from use" in caplog.messages


async def test_what_cannot_cross_fails_at_once_and_exceptions_cross_regardless(node):
    for fn, args, text in [
        (lambda: 1, (), "the function or an argument cannot cross"),
        (repr, (threading.Lock(),), "cannot pickle '_thread.lock'"),
        (threading.Lock, (), "the result cannot cross"),
        (work.decline, (), "Declined: visa declined with 5"),
    ]:
        error, _, attempts = await error_of(node, fn, *args, retry=QUICK)
        assert (text in error, attempts) == (True, 1), error
    error, trace, attempts = await error_of(node, work.raise_local, retry=Retry(give_up_on=(KeyError,)))
    assert (error, attempts) == ("Local: 'gone'", 1)
    assert "in raise_local" in trace


async def test_a_handler_that_cannot_cross_is_refused_before_any_job_runs(make_node):
    class Local(work.Size):
        pass

    declare = Bikesched().handler("job", process=True)
    with pytest.raises(SerializationError, match="top level of a module"):
        declare(lambda job: None)
    with pytest.raises(WrongType, match="plain `def`"):
        declare(spinning)
    node = make_node()
    node.handler(TypedJob("job", Local), process=True)(work.crash)
    with pytest.raises(SerializationError, match="the payload or the result of 'job'"):
        await node.start()


async def test_a_death_fails_that_attempt_alone(make_node, tmp_path):
    async with make_node(processes=2) as node:

        @node.handler("bystander", retry=ONCE)
        async def bystander(job):
            await job.step("wait", work.wait_for_file, str(tmp_path / "go"), process=True)

        handle = await node.schedule(bystander, None)
        await until((tmp_path / "go.began").exists, 60)
        for how, cause in [("segfault", "killed by SIGSEGV"), ("memory", "MemoryError"), ("kill", "out of memory")]:
            assert cause in (await error_of(node, work.crash, how, retry=ONCE))[0]
        (tmp_path / "go").touch()
        await handle.result(20)


async def test_a_compensable_step_whose_process_died_is_undone(node, tmp_path):
    undone = []

    @node.handler("pay", retry=ONCE)
    async def pay(job):
        await job.step("charge", work.charge_and_crash, job.payload, process=True, compensate=undone.append)

    with pytest.raises(JobFailed, match="ProcessDied"):
        await (await node.schedule(pay, str(tmp_path / "keys"))).result(60)
    first, again = (tmp_path / "keys").read_text().split()
    assert first == again
    assert len(undone) == 1
    assert undone != [os.getpid()]


@pytest.mark.parametrize("how", ["timeout", "cancel", "stop"])
async def test_a_spinning_step_is_killed_with_all_that_it_started(make_node, tmp_path, how):
    async with make_node(shutdown_timeout=0) as node:

        @node.handler("spin", retry=ONCE)
        async def spin(job):
            await job.step("spin", work.spin, job.payload, process=True, timeout=1 if how == "timeout" else None)

        handle = await node.schedule(spin, str(tmp_path / "pids"))
        pids = await spinning(tmp_path / "pids")
        if how == "cancel":
            assert alive(pids) == pids
            await handle.cancel()
            await reaches(handle, "cancelled")
        elif how == "timeout":
            assert "passed its timeout" in (await reaches(handle, "failed")).error.message
        else:
            await node.stop()
        assert alive(pids) == []


async def test_a_cancel_lets_a_compensable_step_finish_and_undoes_it(node, tmp_path):
    undone = []

    @node.handler("book")
    async def book(job):
        await job.step("book", work.wait_for_file, job.payload, process=True, compensate=undone.append)

    handle = await node.schedule(book, str(tmp_path / "go"))
    await until((tmp_path / "go.began").exists, 60)
    await handle.cancel()
    await until(lambda: node_of(node).worker.dispatcher.runs[handle.id].outcome)
    (tmp_path / "go").touch()
    await reaches(handle, "cancelled")
    assert alive(undone) == undone != []


@pytest.mark.parametrize("program", ["script", "worker"])
async def test_nothing_outlives_a_node_that_gets_kill_9(spawn, dsn, producer, tmp_path, program):
    if program == "script":
        process = spawn(Path(work.__file__), tmp_path / "pids", env={"BIKESCHED_DSN": dsn})
        await process.wait_for_output("result width=4", 60)
    else:
        spawn("bikesched", "worker", "tests.blocking.work:app", "--dsn", dsn, "--worker-processes", 1, "--threads", 1)
        await producer.schedule("spin", str(tmp_path / "pids"))
    pids = await spinning(tmp_path / "pids")
    node = Path(f"/proc/{pids[1]}/stat").read_text().rpartition(")")[2].split()[1]
    os.kill(int(node), 9)
    await until(lambda: not alive(pids))


async def test_a_script_without_a_main_guard_is_told_so_when_it_starts(spawn, dsn, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(Path(work.__file__).read_text().replace('__name__ == "__main__"', "True"))
    process = spawn(script, env={"BIKESCHED_DSN": dsn})
    assert await process.wait(60) == 1
    assert "start bikesched under `if __name__" in process.output


async def test_a_worker_is_used_again_and_one_that_died_idle_costs_no_attempt(node, tmp_path, monkeypatch):
    """The function's module cannot be imported by its name, as under pytest's --import-mode=importlib."""
    (file := tmp_path / "hidden.py").write_text(
        "import os\nclass Big(bytes): ...\n"
        "def echo(value): return [os.getpid(), len(value)]\n"
        "async def later(value): return echo(value)"
    )
    spec = importlib.util.spec_from_file_location("nowhere.hidden", file)
    hidden = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "nowhere", types.ModuleType("nowhere"))
    monkeypatch.setitem(sys.modules, spec.name, hidden)
    spec.loader.exec_module(hidden)

    @node.handler("job", retry=ONCE)
    async def handler(job):
        return await job.step("echo", getattr(hidden, job.payload), hidden.Big(10**7), process=True)

    async def run(name):
        return await (await node.schedule(handler, name)).result(60)

    pid, size = await run("echo")
    assert await run("later") == [pid, size] == [pid, 10**7]
    os.kill(pid, 9)
    await until(lambda: not node_of(node).context.executor.processes._idle)
    assert (await run("echo"))[0] != pid


async def test_a_handler_in_a_process_can_postpone_and_fork_but_has_no_steps(node):
    node.handler("job", process=True)(work.postpone_and_fork)
    handle = await node.schedule("job", None)
    with pytest.raises(JobFailed, match=r"job\.step needs an `async def` handler"):
        await handle.result(60)
    info = await handle.info()
    assert (info.attempt, info.progress.done) == (1, 3)


async def test_a_step_spends_from_a_limit_and_can_ask_for_a_retry(dsn):
    app = Bikesched(processes=1)

    @app.handler("ask", retry=ONCE)
    async def ask(job):
        await job.step("ask", work.overdraw, process=True, limits={work.TOKENS: 1})

    async with Harness(app, dsn=dsn) as harness:
        first = await app.schedule(ask, None)
        await harness.advance(2)
        second = await app.schedule(ask, None)
        await harness.settle()
        assert [(await handle.info()).state for handle in (first, second)] == ["succeeded", "waiting"]
        await harness.advance(120)
        assert (await second.info()).state == "succeeded"
