"""Faults of PostgreSQL."""

import asyncio
from contextlib import suppress

import asyncpg

from bikesched import Bikesched
from tests.stress.stage import NODE_TIMEOUT
from tests.support.waiting import until


async def restart(trial):
    """A fast shutdown, and a start at once."""
    await _outages(trial, trial.postgres.stop, trial.scaled(4))


async def crash(trial):
    """An immediate shutdown, so that the server comes back through crash recovery."""
    await _outages(trial, trial.postgres.crash, trial.scaled(4))


async def long_outage(trial):
    """Down for more than twice node_timeout, so that every node looks dead to every other."""
    await _outages(trial, trial.postgres.stop, trial.scaled(2), seconds=2.5 * NODE_TIMEOUT)


async def _outages(trial, bring_down, count, seconds=0):
    async with trial.stage() as stage:
        for _ in range(count):
            flood = asyncio.create_task(stage.traffic.flood(trial.scaled(10_000), over=1))
            await asyncio.sleep(trial.random.uniform(0.2, 1))
            await bring_down()
            await asyncio.sleep(seconds)
            await trial.postgres.start()
            await stage.expect_resumption()
            await flood


async def down_at_completion(trial):
    """Down when a handler returns, and back within node_timeout: the outcome is recorded, and the handler ran once."""
    async with trial.stage(node_timeout=30) as stage:
        for bring_down in (trial.postgres.stop, trial.postgres.crash):
            handle, _, release = await stage.hold()
            await bring_down()
            release()
            await until(lambda job_id=str(handle.id): any(e.subject == job_id for e in stage.ledger.read("end")))
            await trial.postgres.start()
            await stage.expect_resumption()
            if (runs := await handle.result(60)) != 1:
                trial.report.violation("ran again", f"work that was finished during the outage ran {runs} times")


async def out_of_connections(trial):
    """The nodes lose their connections, and other clients take all that the server allows."""
    evict = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE usename = 'app'"
    async with trial.stage() as stage:
        hogs = []
        try:
            while not hogs or await hogs[0].fetchval(evict):
                with suppress(asyncpg.TooManyConnectionsError):
                    while True:
                        hogs.append(await asyncpg.connect(trial.postgres.dsn()))
            await asyncio.sleep(1.5 * NODE_TIMEOUT)
        finally:
            for hog in hogs:
                hog.terminate()
        await stage.expect_resumption()


async def read_only(trial):
    """The server refuses writes for a while, as a managed one does when its disk is full."""
    async with trial.stage() as stage:
        for seconds in (NODE_TIMEOUT / 2, NODE_TIMEOUT * 2):
            await trial.postgres.configure("default_transaction_read_only", "on")
            try:
                await asyncio.sleep(seconds)
            finally:
                await trial.postgres.configure("default_transaction_read_only", "off")
            await stage.expect_resumption()


async def failover(trial):
    """The primary crashes under load, and its synchronous standby is promoted. The DSN names both."""
    primary = trial.postgres
    async with primary.synchronous_standby() as standby:
        both = primary.dsn("app").replace(f":{primary.port}/", f":{primary.port},127.0.0.1:{standby.port}/")
        async with trial.stage(dsn=both) as stage:
            flood = asyncio.create_task(stage.traffic.flood(trial.scaled(30_000), over=4))
            await asyncio.sleep(trial.random.uniform(1, 2))
            await primary.crash()
            await standby.execute("SELECT pg_promote()")
            trial.postgres = standby
            await stage.expect_resumption()
            await flood


async def unreplicated(trial):
    """The primary restarts while commits wait for an absent standby. Their retries must wait for it too."""
    primary = trial.postgres
    async with primary.synchronous_standby() as standby, Bikesched(primary.dsn(), work=False) as client:
        for what, request in {"job": client.schedule("plain"), "event": client.publish("approved", "key")}.items():
            await standby.stop()
            call = asyncio.create_task(request)
            await until(lambda: primary.execute("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
            await primary.crash()
            await primary.start()
            if (await asyncio.wait([call], timeout=1.5))[0]:
                trial.report.violation("lost", f"the {what} was acknowledged, and no standby has it")
            await standby.start()
            await call
        trial.report.jobs += await primary.execute("SELECT count(*) FROM bikesched_jobs")
