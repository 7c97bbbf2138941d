"""Ways in which people set up their database."""

import asyncio
import logging
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from bikesched import JobCancelled
from tests.stress.job_kinds import KINDS, open_snapshot, reads_per_job
from tests.stress.nodes import processes
from tests.stress.servers import PgBouncer, Postgres
from tests.support.waiting import until

ROUND_TRIP = "median seconds from schedule to result"


async def pgbouncer(trial):
    """PgBouncer in transaction mode, with nothing configured but the DSN."""
    # Two polls, of half a second at most: the node's for the job, and the caller's for the result.
    await _through_pgbouncer(trial, direct_listen=False, round_trip=1)


async def pgbouncer_listen(trial):
    """The same with listen_dsn, which makes dispatch instant."""
    await _through_pgbouncer(trial, direct_listen=True, round_trip=0.1)


async def _through_pgbouncer(trial, direct_listen, round_trip):
    async with PgBouncer.before(trial.postgres) as pooler:
        listen_dsn = trial.postgres.dsn("app") if direct_listen else None
        async with trial.stage(dsn=pooler.dsn("app"), listen_dsn=listen_dsn, node_timeout=5) as stage:
            await _cancel_a_running_job(stage)
            await _pause_a_queue(stage)
            times = [await stage.round_trip(node) for node in stage.nodes * trial.scaled(30 if direct_listen else 3)]
            trial.report.measure(ROUND_TRIP, statistics.median(times), at_most=round_trip)
            stage.nodes[0].kill()
            await stage.nodes[0].start()
            await stage.traffic.flood(trial.scaled(20_000))
            for node in stage.nodes[1:]:
                if (said := node.log.count("LISTEN delivers nothing")) != (0 if direct_listen else 1):
                    trial.report.violation("log", f"{node.name} said {said} times that LISTEN delivers nothing")


async def _cancel_a_running_job(stage):
    handle, _, _ = await stage.hold()
    await stage.traffic.cancel(handle)
    try:
        await handle.result(stage.trial.progress_timeout)
    except JobCancelled:
        await until(lambda: any(entry.subject == str(handle.id) for entry in stage.ledger.read("end")))


async def _pause_a_queue(stage):
    queue = stage.client.queue(name := stage.nodes[0].name)
    await queue.pause()
    handle = await stage.traffic.schedule("plain", queue=name)
    await asyncio.sleep(1)
    if (state := (await handle.info()).state) != "scheduled":
        stage.report.violation("pause", f"a job in a paused queue is {state}")
    await queue.resume()
    await stage.traffic.result(handle, stage.trial.progress_timeout)


async def old_snapshot(trial):
    """200,000 jobs pass while a snapshot from before them stays open, so that vacuum can remove nothing."""
    await _compare_reads(trial)
    count = trial.scaled(200_000)
    normal = await _throughput(trial, count // 4, snapshot=False)  # a smaller table is no slower
    async with Postgres.fresh() as postgres:  # the first server may still be vacuuming
        await trial.postgres.crash()
        burdened = await _throughput(replace(trial, postgres=postgres), count, snapshot=True)
    trial.report.measure("jobs a second", round(normal))
    trial.report.measure("jobs a second under the snapshot", round(burdened))
    trial.report.measure("ratio", burdened / normal, at_least=0.7)


async def _compare_reads(trial):
    """Another 200,000, of two kinds at a time. Each kind's last jobs are compared with some that met no snapshot."""
    postgres, sample = trial.postgres, trial.scaled(2000, least=100)
    count = trial.scaled(200_000, least=2 * sample * len(KINDS)) // len(KINDS)
    for kind in KINDS:  # counting reads ends the connections of a role, so each kind has its own
        await postgres.execute(f"CREATE ROLE {kind}_jobs LOGIN PASSWORD '{postgres.password}' IN ROLE app")
    dsns = {kind: postgres.dsn(f"{kind}_jobs") for kind in KINDS}
    normal = {kind: await reads_per_job(dsns[kind], kind, kind, sample) for kind in KINDS}
    async with open_snapshot(postgres.dsn("app")):
        with ProcessPoolExecutor(2, processes) as pool:
            burdened = {
                kind: pool.submit(_reads_in_a_process, dsns[kind], kind, sample, count - sample)
                for kind in reversed(KINDS)  # the slowest first
            }
            for kind in KINDS:
                ratio = await asyncio.wrap_future(burdened[kind]) / normal[kind]
                trial.report.measure(f"index reads for {kind} jobs, against normal", ratio, at_most=3)
                trial.report.jobs += sample + count


def _reads_in_a_process(dsn, kind, count, after):
    logging.getLogger("bikesched").setLevel(logging.ERROR)  # it warns of the connections that are ended
    return asyncio.run(reads_per_job(dsn, kind, kind, count, after))


async def _throughput(trial, count, snapshot):
    async with trial.stage(node_timeout=30) as stage, stage.connection() as reader:
        if snapshot:
            await reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM bikesched_jobs")
        began = time.monotonic()
        await stage.traffic.flood(count)
        # Counting the live jobs would itself slow down under the snapshot. So wait for a job that runs last.
        await stage.traffic.result(await stage.traffic.schedule("plain", priority=-2), 300)
        return count / (time.monotonic() - began)


async def no_ddl_role(trial):
    """The nodes' role may only read and write rows, and has migrate=False."""

    async def grant(stage):
        async with stage.connection() as connection:
            await connection.execute(
                "REVOKE TEMPORARY ON DATABASE postgres FROM PUBLIC; GRANT USAGE ON SCHEMA jobs TO clerk;"
                "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA jobs TO clerk"
            )

    await trial.postgres.execute(f"CREATE ROLE clerk LOGIN PASSWORD '{trial.postgres.password}'")
    async with trial.stage(dsn=trial.postgres.dsn("clerk"), migrate=False, history=60, prepare=grant) as stage:
        stage.nodes[0].kill()
        await stage.nodes[0].start()
        await stage.traffic.flood(trial.scaled(5_000), over=1)


async def two_schemas(trial):
    """Two installations in one database, with the same names and keys, neither block nor wake each other."""
    async with (
        trial.stage(schema="east", node_timeout=30) as east,
        trial.stage(schema="west", node_timeout=30) as west,
        east.connection() as blocker,
        east.connection() as listener,
    ):
        heard = []
        channel = await listener.fetchval("SELECT bikesched_channel()")
        for name in (channel, f"{channel}_ended"):
            await listener.add_listener(name, lambda *notification: heard.append(notification))
        await until(lambda: heard)
        async with blocker.transaction():  # blocks all work in east
            await blocker.execute("SELECT bikesched_lock('turns'); LOCK bikesched_jobs")
            await asyncio.sleep(0.5)
            heard.clear()
            await west.traffic.flood(trial.scaled(5_000))
            for name in ("family", "limited"):
                await west.traffic.result(await west.traffic.schedule(name), 10)
            # Publishing needs neither lock, so east's own callers may still send the notification "inbox".
            if foreign := [message for *_, message in heard if message != "inbox"]:
                trial.report.violation("crosstalk", f"east heard west: {foreign[0]!r}")
