import re
import shlex

import httpx
import pytest

from tests.cli.leftovers import running
from tests.support.waiting import until


@pytest.fixture
def start_demo(spawn, tmp_path):
    async def start(*options):
        """Returns the demo, and the ids of its server and its two workers."""
        demo = spawn("bikesched", "demo", *options, env={"TMPDIR": tmp_path, "BIKESCHED_DSN": "unused"}, cwd=tmp_path)
        workers = re.findall(r"\(pid (\d+)\)", await demo.wait_for_output("are ready", 90))
        [pid_file] = tmp_path.rglob("postmaster.pid")
        pids = [pid_file.read_text().split()[0], *workers]
        assert len(pids) == 3 and all(map(running, pids))
        return demo, pids

    return start


async def test_orders_survive_a_killed_worker_and_nothing_is_left(start_demo, tmp_path):
    demo, pids = await start_demo()
    assert await demo.wait(90) == 0
    assert len(re.findall(r"^47\d\d .* succeeded", demo.output, re.MULTILINE)) == 7
    assert demo.output.count("east died, west") == 3
    assert "ok     each step of each order was recorded once" in demo.output
    assert "\x1b" not in demo.output
    assert not any(map(running, pids))
    assert list(tmp_path.iterdir()) == []


async def test_ctrl_c_leaves_nothing_behind(start_demo, tmp_path):
    demo, pids = await start_demo()
    demo.interrupt()
    demo.interrupt()
    assert await demo.wait(60) == 130
    assert "Traceback" not in demo.output
    assert not any(map(running, pids))
    assert list(tmp_path.iterdir()) == []


async def test_no_process_outlives_a_killed_demo(start_demo):
    demo, pids = await start_demo()
    demo.kill()
    await until(lambda: not any(map(running, pids)), 60)


async def test_the_playground_has_a_stuck_order_that_its_hint_mends(start_demo, tmp_path, make_node, cli):
    demo, pids = await start_demo("--ui")
    output = await demo.wait_for_output("Ctrl-C", 60)
    async with httpx.AsyncClient(trust_env=False, timeout=30, follow_redirects=True) as browser:
        assert (await browser.get(re.search(r"http://\S+", output)[0])).status_code == 200
    [dsn] = shlex.split(re.search(r"BIKESCHED_DSN=(.*)", output)[1])
    assert (await cli(*shlex.split(re.search(r"bikesched (publish .*)", output)[1]), "--dsn", dsn)).code == 0
    async with make_node(dsn, work=False) as client:
        [order] = (await client.admin.jobs(reference=4711, name="order")).items
        assert (await client.job(order.id).result(60)).startswith("courier")
    demo.interrupt()
    assert await demo.wait(60) == 0
    assert "Traceback" not in demo.output
    assert not any(map(running, pids))
    assert list(tmp_path.iterdir()) == []
