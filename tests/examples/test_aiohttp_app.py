from uuid import uuid4

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from docs.examples import aiohttp_app


async def test_the_app_counts_words(bikesched_dsn, monkeypatch):
    monkeypatch.setenv("BIKESCHED_DSN", bikesched_dsn)
    monkeypatch.delenv("WEBHOOK_URL", raising=False)
    async with TestClient(TestServer(aiohttp_app.make_app())) as client:
        assert await (await client.post("/counts", data="To be to")).json() == {"to": 2, "be": 1}
        assert [(await client.get(f"/counts/{wrong}")).status for wrong in ("nonsense", uuid4())] == [404, 404]


async def test_a_webhook_that_is_down_is_called_again_under_the_same_key(bikesched_harness, monkeypatch):
    keys = []

    async def webhook(request):
        keys.append(request.headers["Idempotency-Key"])
        return web.Response(status=503 if len(keys) == 1 else 200)

    receiver = web.Application()
    receiver.router.add_post("/", webhook)
    async with TestServer(receiver) as server:
        monkeypatch.setenv("WEBHOOK_URL", str(server.make_url("/")))
        harness = await bikesched_harness(aiohttp_app.bikesched)
        handle = await aiohttp_app.bikesched.schedule(aiohttp_app.count, "bell")
        await harness.advance(60)
        assert await handle.result(20) == {"bell": 1}
    assert len(keys) == 2
    assert keys[0] == keys[1]
