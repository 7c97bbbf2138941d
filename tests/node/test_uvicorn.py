"""Inside a real FastAPI app, served by uvicorn."""

import re

import httpx
import pytest

from tests.support.nodes import reaches

READY = "Application startup complete"


@pytest.fixture
def serve(spawn, dsn):
    def start(*options, **env):
        return spawn("uvicorn", "tests.node.shop:app", "--port", 0, *options, env={"BIKESCHED_DSN": dsn, **env})

    return start


async def post(server, path, body):
    address = re.search(r"http://127\.0\.0\.1:\d+", await server.wait_for_output("Press CTRL+C", 60))[0]
    async with httpx.AsyncClient(trust_env=False, timeout=20) as client:
        return (await client.post(address + path, json=body)).raise_for_status().json()


async def test_an_order_survives_kill_9_and_finishes_on_another_node(serve, producer):
    first, payment = serve(SHOP_HANGS=1), {"event_id": "evt_1", "intent_id": "pi_7", "cents": 1250}
    handle = producer.job(await post(first, "/orders", {"id": 7}))
    await reaches(handle, "waiting")
    await post(first, "/webhook", payment)
    await first.wait_for_output("marking it paid")
    first.kill()
    second = serve()
    assert await post(second, "/orders", {"id": 7}) == str(handle.id)
    await post(second, "/webhook", payment)
    assert await handle.result(30) == {"order": 7, "cents": 1250}
    info, output = await handle.info(), first.output + second.output
    assert (info.attempt, [step.name for step in info.steps]) == (1, ["create-intent", "await-payment", "mark-paid"])
    assert (output.count("creating the intent"), output.count("cancelling the intent")) == (1, 0)
    before, after = re.findall(r"under key (\S+)", output)
    assert before == after


@pytest.mark.parametrize(("how", "job"), [("interrupt", "stubborn"), ("terminate", "hang")])
async def test_a_signal_ends_the_server_and_hands_its_job_back(serve, producer, how, job):
    handle, server = await producer.schedule(job), serve()
    await server.wait_for_output("hanging", 60)
    await server.wait_for_output("Press CTRL+C")
    getattr(server, how)()
    await server.wait(20)
    info = await handle.info()
    assert (info.state, info.attempt) == ("scheduled", 1)
    assert "Application shutdown complete" in server.output


async def test_a_reload_moves_the_job_to_the_new_process(serve, producer, tmp_path):
    handle, server = await producer.schedule("hang"), serve("--reload", "--reload-dir", tmp_path)
    await server.wait_for_output("hanging", 60)
    await server.wait_for_output(READY)
    (tmp_path / "changed.py").write_text("changed = True")
    await server.wait_for_output("hanging", 60, count=2)
    await server.wait_for_output(READY, count=2)
    server.interrupt()
    await server.wait(20)
    info = await handle.info()
    assert (info.state, info.attempt) == ("scheduled", 1)
