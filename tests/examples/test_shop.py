import json

import httpx
import pytest
from fastapi.testclient import TestClient

from docs.examples import shop

ORDER = {"id": "o-1", "items": ["bell", "pump"]}


@pytest.fixture
async def database(bikesched_dsn, monkeypatch):
    monkeypatch.setenv("BIKESCHED_DSN", bikesched_dsn)
    async with shop.database():
        yield bikesched_dsn


@pytest.fixture
async def client():
    async with httpx.AsyncClient(transport=httpx.ASGITransport(shop.app), base_url="http://shop") as client:
        yield client


async def test_an_order_is_packed_once_however_often_its_handler_replays(database, bikesched_harness, client):
    harness = await bikesched_harness(shop.bikesched, dsn=database, replay=True)
    assert (await client.post("/orders", json=ORDER)).status_code == 202
    await harness.settle()
    assert (await client.get("/orders/o-1")).json() == {"status": "shipped", "packed": 2}


def test_a_refused_order_leaves_no_job(bikesched_sync_harness, monkeypatch):
    harness = bikesched_sync_harness(shop.bikesched)
    monkeypatch.setenv("BIKESCHED_DSN", harness.dsn)  # for the shop's own engine
    with TestClient(shop.app) as client:
        assert [client.post("/orders", json=ORDER).status_code for _ in range(2)] == [202, 409]
        harness.settle()
    assert [job.state for job in shop.bikesched.sync.admin.jobs(reference="o-1").items] == ["succeeded"]


async def test_under_its_own_lifespan_it_streams_progress_to_the_end(bikesched_dsn, monkeypatch, client):
    monkeypatch.setenv("BIKESCHED_DSN", bikesched_dsn)
    async with shop.lifespan(shop.app):
        await client.post("/orders", json=ORDER)
        response = await client.get("/orders/o-1/progress")
        assert (await client.get("/health")).json() == {"ok": True, "reasons": []}
    assert response.headers["content-type"].startswith("text/event-stream")
    last = json.loads(response.text.split("\n\n")[-2].removeprefix("data: "))
    assert last == {"state": "succeeded", "progress": {"done": 2, "total": 2, "message": "packed pump"}}
    assert (await client.get("/health")).status_code == 503
