import asyncio
import os
import re
import signal
import socket
from pathlib import Path

import httpx
import pytest

from tests.cli.leftovers import running
from tests.support.waiting import until

APP = "tests.cli.sample_app:bikesched"
READY = "is ready"


@pytest.fixture
def worker(spawn, dsn):
    return lambda *options, app=APP, env=None, **more: spawn(
        "bikesched", "worker", app, *options, env={"BIKESCHED_DSN": dsn, **(env or {})}, **more
    )


@pytest.fixture
async def client(make_node):
    async with make_node(work=False) as client:
        yield client


def ready_pids(process):
    return [int(pid) for pid in re.findall(r"\[(\d+)\].* is ready", process.output)]


async def probe(process):
    url = re.search(r"http://\S+", await process.wait_for_output("answering probes", 60))[0]
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        return await http.get(url + "healthz")


@pytest.mark.parametrize("options", [[], ["--processes", "2"]])
async def test_sigterm_lets_a_running_handler_finish(worker, client, tmp_path, options):
    process = worker(*options)
    handle = await client.schedule("until-file", str(tmp_path / "go"))
    await process.wait_for_output("handler is running", 60)
    process.terminate()
    await process.wait_for_output("stopping", 60, count=len(ready_pids(process)))
    (tmp_path / "go").touch()
    assert await process.wait(60) == 0
    assert await handle.result(0) == "finished"
    assert not any(map(running, ready_pids(process)))


async def test_a_handler_that_ignores_cancellation_does_not_keep_the_process(worker, client):
    process = worker(env={"SHUTDOWN_TIMEOUT": 0})
    handle = await client.schedule("stubborn")
    await process.wait_for_output("handler is running", 60)
    process.interrupt()
    assert await process.wait(60) == 0
    info = await handle.info()
    assert (info.state, info.attempt) == ("scheduled", 1)


async def test_a_second_ctrl_c_exits_at_once(worker, client):
    process = worker()
    await client.schedule("stubborn")
    await process.wait_for_output("handler is running", 60)
    await until(lambda: process.returncode is not None or process.interrupt())
    assert process.returncode == 130


async def test_options_override_the_application(worker, client, dsn, db):
    elsewhere, mail = await client.schedule("pid"), await client.schedule("mail", {"to": "a"}, queue="mail")
    worker("--queues", "mail, other", "--slots", 7, "--node-name", "n", "--dsn", dsn, env={"BIKESCHED_DSN": None})
    assert await mail.result(60) == "a"
    assert (await elsewhere.info()).state == "scheduled"
    assert tuple(await db.fetchrow("SELECT name, slots, queues FROM bikesched_nodes")) == ("n", 7, ["mail", "other"])


async def test_probes_follow_the_database(worker, proxy):
    process = worker("--health-port", 0, "--dsn", proxy.dsn)
    await process.wait_for_output(READY, 60)
    assert (await probe(process)).json() == {"ok": True, "reasons": []}
    proxy.cut()
    response = await probe(process)
    assert response.status_code == 503 and response.json()["reasons"]


async def test_a_dead_process_is_replaced_and_none_outlives_the_supervisor(worker):
    process = worker("--processes", 2, "--health-port", 0)
    await process.wait_for_output(READY, 60, count=2)
    assert (await probe(process)).status_code == 200
    victim = ready_pids(process)[0]
    os.kill(victim, signal.SIGKILL)
    assert (await probe(process)).json() == {"ok": False, "reasons": [f"process {victim} does not answer"]}
    await process.wait_for_output(READY, 60, count=3)
    assert (await probe(process)).status_code == 200
    process.kill()
    await until(lambda: not any(map(running, ready_pids(process))), 60)


async def test_reload_follows_the_source_through_a_broken_version(worker, client, tmp_path):
    def save(version):
        lines = ["from bikesched import Bikesched", "app = Bikesched()", "@app.handler('version')"]
        (tmp_path / "shop.py").write_text("\n".join([*lines, f"async def version(job): return {version}"]))

    save(1)
    process = worker("--reload", app="shop:app", cwd=tmp_path)
    assert await (await client.schedule("version")).result(60) == 1
    save("(")
    await process.wait_for_output("waiting for a change", 60)
    save(222)
    assert await (await client.schedule("version")).result(60) == 222
    process.interrupt()
    assert await process.wait(60) == 0


async def test_sigterm_drains_a_reloading_worker(worker, client, tmp_path):
    process = worker("--reload", cwd=tmp_path, env={"PYTHONPATH": Path(__file__).parents[2]})
    handle = await client.schedule("until-file", str(tmp_path / "go"))
    await process.wait_for_output("handler is running", 60)
    process.terminate()
    await process.wait_for_output("stopping", 60)
    (tmp_path / "go").touch()
    assert await process.wait(60) == 0
    assert await handle.result(0) == "finished"


async def test_no_worker_outlives_a_reloader_that_is_killed(worker, tmp_path):
    (tmp_path / "shop.py").write_text("from bikesched import Bikesched\napp = Bikesched()")
    process = worker("--reload", app="shop:app", cwd=tmp_path)
    await process.wait_for_output(READY, 60)
    [pid] = ready_pids(process)
    process.kill()
    await until(lambda: not running(pid), 60)


async def test_a_worker_that_cannot_start_says_why_and_exits(worker):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "there is no module 'nowhere'": (2, worker("--processes", 2, app="nowhere:app")),
            f"try {APP}": (2, worker(app="tests/cli/sample_app.py:app")),
            "cannot answer probes": (1, worker("--health-port", taken.getsockname()[1])),
        }
        await asyncio.gather(*(process.wait(60) for _, process in cases.values()))
    for message, (code, process) in cases.items():
        assert (process.returncode, message in process.output, "Traceback" in process.output) == (code, True, False)


async def test_sigterm_ends_a_worker_whose_loop_is_blocked(worker, client, tmp_path):
    (tmp_path / "hasty.py").write_text(
        "from bikesched._cli.workers import node\nfrom tests.cli.sample_app import bikesched\nnode.EXIT_GRACE = 0.1"
    )
    process = worker(app="hasty:bikesched", cwd=tmp_path, env={"SHUTDOWN_TIMEOUT": 0})
    await client.schedule("blocking")
    await process.wait_for_output("handler is running", 60)
    process.terminate()
    assert await process.wait(60) == 1


async def test_the_process_ends_with_its_node(worker, client):
    process = worker(env={"SHUTDOWN_TIMEOUT": 0})
    await client.schedule("stop-the-node")
    assert await process.wait(60) == 1
    assert "the node has stopped by itself" in process.output
