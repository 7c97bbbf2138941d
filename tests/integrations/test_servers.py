"""FastAPI under uvicorn, and aiohttp under its own server."""

import socket

import httpx
import pytest
from fastapi.testclient import TestClient

from tests.integrations import served
from tests.support.waiting import until

UVICORN = ("uvicorn", "tests.integrations.served:fastapi_app", "--factory", "--host", "127.0.0.1")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


async def get(port, path):
    async def answer():
        async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
            try:
                return await client.get(f"http://127.0.0.1:{port}{path}")
            except httpx.ConnectError:  # the lifespan comes before the socket
                return None

    return (await until(answer)).raise_for_status().json()


async def live_nodes(db):
    return await db.fetchval("SELECT count(DISTINCT id) FROM bikesched_nodes WHERE NOT dead")


@pytest.mark.parametrize(
    ("command", "workers", "ending"),
    [
        ((*UVICORN, "--port"), 1, "interrupt"),
        ((*UVICORN, "--workers", 2, "--port"), 2, "terminate"),
        (("tests.integrations.served",), 1, "interrupt"),
    ],
    ids=["uvicorn", "uvicorn-workers", "aiohttp"],
)
async def test_it_serves_and_hands_its_job_back_when_it_ends(spawn, dsn, db, port, command, workers, ending):
    server = spawn(*command, port, env={"BIKESCHED_DSN": dsn})
    await server.wait_for_output("app up", 60, count=workers)
    assert await live_nodes(db) == workers
    assert await get(port, "/double") == 4
    job_id = await db.fetchval("SELECT bikesched_schedule('stuck')")
    await server.wait_for_output("stuck in attempt 1")

    getattr(server, ending)()
    await server.wait(30)
    assert server.output.count("app down") == workers
    assert "Traceback" not in server.output
    job = await db.fetchrow("SELECT state, attempt FROM bikesched_jobs WHERE id = $1", job_id)
    assert (*job, await live_nodes(db)) == ("scheduled", 1, 0)


async def test_a_reload_moves_a_running_job_to_the_new_process(spawn, dsn, db, port, tmp_path):
    server = spawn(*UVICORN, "--port", port, "--reload", cwd=tmp_path, env={"BIKESCHED_DSN": dsn})
    await server.wait_for_output("app up", 60)
    await db.execute("SELECT bikesched_schedule('stuck')")
    await server.wait_for_output("stuck in attempt 1")
    (tmp_path / "changed.py").write_text("")
    await server.wait_for_output("stuck in attempt 1", 60, count=2)
    assert await get(port, "/blocking") == ["hello", 6]
    assert await live_nodes(db) == 1
    server.interrupt()
    await server.wait(30)


def test_one_instance_serves_one_test_client_after_another(dsn, monkeypatch):
    monkeypatch.setenv("BIKESCHED_DSN", dsn)
    for _ in range(2):
        with TestClient(served.fastapi_app()) as client:
            assert client.get("/double").json() == 4
            assert served.bikesched.sync.schedule(served.double, 4).result(20) == 8
