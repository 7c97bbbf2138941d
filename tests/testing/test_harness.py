"""What a harness does to an instance and a database, and that it puts them back."""

import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from bikesched import Bikesched, UsageError
from bikesched.testing import BlockingHarness, Harness
from tests.support.databases import dsn_with


@asynccontextmanager
async def real_resources():
    yield "real"


async def tell_resources(job):
    return job.resources


async def test_the_configured_database_is_untouched_and_serves_again_afterwards(dsn, db, server_dsn, monkeypatch):
    monkeypatch.setenv("BIKESCHED_TEST_DSN", server_dsn)
    app = Bikesched(dsn, resources=real_resources)
    job = app.handler("tell")(tell_resources)
    async with Harness(app, resources="fake", replay=True):
        assert await (await app.schedule(job)).result(20) == "fake"
        assert await db.fetchval("SELECT to_regclass('bikesched_jobs')") is None
    async with app:
        assert await (await app.schedule(job)).result(20) == "real"
        with pytest.raises(UsageError, match="started already"):
            await Harness(app, dsn=dsn).start()
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 1


async def test_settings_for_production_do_not_get_in_the_way(server_dsn, bikesched_harness):
    missing = dsn_with(server_dsn, database="missing")
    app = Bikesched(missing, listen_dsn=missing, schema="Our jobs", work=False, migrate=False, retention=0)
    job = app.handler("tell")(tell_resources)
    harness = await bikesched_harness(app, resources=real_resources)
    handle = await app.schedule(job, delay=60)
    await harness.advance(timedelta(days=100))
    assert await handle.result(0) == "real"


async def test_a_given_database_gets_its_clock_back(dsn, db):
    async with Harness(Bikesched(), dsn=dsn) as harness:
        await harness.advance(timedelta(days=2))
        async with db.transaction(readonly=True):
            assert await db.fetchval("SELECT bikesched_now()") > datetime.now(UTC) + timedelta(days=1)
    assert await db.fetchval("SELECT bikesched_now() BETWEEN now() AND clock_timestamp()")


async def test_a_lifespan_may_start_the_instance_too(bikesched_harness):
    app = Bikesched()
    job = app.handler("tell")(tell_resources)
    web = FastAPI(lifespan=app.lifespan)

    @web.post("/")
    async def create() -> str:
        return str((await app.schedule(job, delay=60)).id)

    harness = await bikesched_harness(app, resources="fake")
    client = httpx.AsyncClient(transport=httpx.ASGITransport(web), base_url="http://test")
    async with web.router.lifespan_context(web), client:
        job_id = (await client.post("/")).json()
    with pytest.raises(UsageError, match="TestClient"):
        await asyncio.to_thread(asyncio.run, app.start())

    await app.stop()  # with no start of its own, a real one
    with pytest.raises(UsageError, match="has been stopped"):
        await harness.settle()
    await app.start()
    await harness.advance(60)
    assert await app.job(job_id).result(0) == "fake"


def test_jobs_run_on_a_test_clients_loop_while_it_is_open(bikesched_sync_harness):
    app = Bikesched()
    web = FastAPI(lifespan=app.lifespan)

    @app.handler("nap")
    async def nap(job):
        await job.sleep("nap", 60)
        return id(asyncio.get_running_loop())

    @web.post("/")
    async def create() -> tuple[str, int]:
        return str((await app.schedule(nap)).id), id(asyncio.get_running_loop())

    harness = bikesched_sync_harness(app, replay=True)
    before = app.sync.schedule(nap)
    with TestClient(web) as client:
        during, loop = client.post("/").json()
        harness.advance(60)
        assert before.result(0) == app.sync.job(during).result(0) == loop
        after = app.sync.job(client.post("/").json()[0])
    harness.advance(59)
    assert after.info().state == "waiting"
    harness.advance(1)
    assert after.result(0) != loop

    with TestClient(web):  # fixtures may end in either order
        harness.stop()
        assert "not started" in asyncio.run(app.health()).reasons[0]


def test_the_blocking_face_keeps_no_connection_across_the_harness(dsn, bikesched_dsn):
    app = Bikesched(dsn)
    app.sync.schedule("real")
    with BlockingHarness(app, dsn=bikesched_dsn):
        with app.sync:
            app.sync.schedule("test")
        assert [job.name for job in app.sync.admin.jobs().items] == ["test"]
    assert [job.name for job in app.sync.admin.jobs().items] == ["real"]
    app.sync.stop()


async def test_without_pytest_an_error_carries_those_of_the_jobs(dsn):
    app = Bikesched()

    @app.handler("broken")
    async def broken(job):
        raise KeyError("no such bike")

    with pytest.raises(LookupError, match="KeyError: 'no such bike'"):
        async with Harness(app, dsn=dsn) as harness:
            await app.schedule(broken)
            await harness.settle()
            raise LookupError
