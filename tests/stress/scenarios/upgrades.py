"""Moving a busy cluster to the next release of bikesched."""

import asyncio
import sys
import time
from contextlib import asynccontextmanager

from tests.stress.checker import BALLAST
from tests.support.processes import PROJECT
from tests.support.waiting import until
from tests.upgrade import next_release

LONGEST_DELAY = 1.0
FILL = f"""
    INSERT INTO bikesched_jobs (id, created_at, run_at, wake_at, priority, state, name, queue, payload)
    SELECT lpad(to_hex(n), 32, '0')::uuid, now(), due, due, 0, 'scheduled', '{BALLAST}', 'default', n::text
    FROM generate_series(1, $1::integer) n, LATERAL (SELECT now() + interval '1 year') AS later (due)"""
FILLED = "SELECT shard IS NOT NULL FROM bikesched_jobs WHERE id = lpad(to_hex($1::integer), 32, '0')::uuid"
BUILDING = "SELECT pid FROM pg_stat_progress_create_index WHERE relid = 'bikesched_jobs'::regclass"
VERSION = "SELECT max(version) FROM bikesched_migrations"


async def upgrade(trial):
    """Two million jobs get a column and an index, beside open transactions. The upgrade is killed three times."""
    count = trial.scaled(2_000_000)

    async def fill(stage):
        async with stage.connection() as connection:
            await connection.execute(FILL, count)
            await connection.execute("CHECKPOINT")

    async with trial.stage(prepare=fill, node_timeout=10) as stage, stage.connection() as watcher:
        sql = next_release.write(stage.ledger.folder / "next")
        async with _measuring_delays(stage):
            async with _open_transaction(stage), _upgrading(stage, sql) as process:
                await process.stderr.readuntil(b"the upgrade waits for a transaction")
            async with _upgrading(stage, sql):
                await until(lambda: watcher.fetchval("SELECT to_regclass('bikesched_shards')"), 60)
                await until(lambda: watcher.fetchval(FILLED, count // 4), 200)
            async with _open_snapshot(stage):  # the build cannot end before the snapshot does
                async with _upgrading(stage, sql):
                    await until(lambda: watcher.fetchval(BUILDING), 300)
                await until(lambda: watcher.fetchval(f"SELECT NOT EXISTS ({BUILDING})"), 60)
            assert await watcher.fetchval(VERSION) == next_release.THIS
            async with _upgrading(stage, sql) as process:
                # A small index may be built between two looks.
                await until(
                    lambda: watcher.fetchval(f"SELECT EXISTS ({BUILDING}) OR ({VERSION}) > {next_release.THIS}"), 300
                )
                async with _open_transaction(stage):
                    await asyncio.sleep(3)
                assert await process.wait() == 0, await process.stderr.read()
            await asyncio.sleep(2)
        await _restart_both_releases(stage, sql)
        await _check_result(stage, watcher, count)


@asynccontextmanager
async def _upgrading(stage, sql):
    """A process of the next release migrates. If it still runs at the end of the block, it gets kill -9."""
    arguments = "-m", next_release.__name__, sql, stage.trial.postgres.dsn("app"), stage.settings["schema"]
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, cwd=PROJECT, stderr=-1)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@asynccontextmanager
async def _open_transaction(stage):
    async with stage.connection("app") as connection, connection.transaction():
        await stage.traffic.schedule("plain", connection=connection)
        yield


@asynccontextmanager
async def _open_snapshot(stage):
    async with stage.connection() as connection, connection.transaction(isolation="repeatable_read"):
        await connection.execute("SELECT FROM accounts")
        yield


@asynccontextmanager
async def _measuring_delays(stage):
    """Schedules one job after another, and times each call and how long each job waits for its claim."""
    stop = asyncio.Event()

    async def probe():
        while not stop.is_set():
            began = time.monotonic()
            handle = await stage.traffic.schedule("plain", priority=1)
            stage.report.worst("seconds for a schedule", time.monotonic() - began, at_most=LONGEST_DELAY)
            await stage.traffic.result(handle, 60)
            info = await handle.info()
            waited = (info.started_at - info.created_at).total_seconds()
            stage.report.worst("seconds until a claim", waited, at_most=LONGEST_DELAY)
            await asyncio.sleep(0.02)

    async with asyncio.TaskGroup() as probes:
        probes.create_task(probe())
        yield
        stop.set()


async def _restart_both_releases(stage, sql):
    stage.nodes[0].release = sql
    for node in (stage.nodes[0], stage.nodes[1], stage.nodes[0]):
        await node.stop()
        await node.start()
        await asyncio.gather(*map(stage.round_trip, stage.nodes))
    await stage.traffic.flood(stage.trial.scaled(20_000), over=2)


async def _check_result(stage, connection, count):
    versions = sorted(node.schema_version for node in await stage.client.admin.nodes() if node.alive)
    assert versions == [next_release.THIS, next_release.THIS, next_release.NEXT], versions
    assert await connection.fetchval(VERSION) == next_release.NEXT
    assert await connection.fetchval(
        "SELECT indisvalid FROM pg_index WHERE indexrelid = 'bikesched_jobs_shards'::regclass"
    )
    filled = await connection.fetchval("SELECT count(shard) FROM bikesched_jobs WHERE name = $1", BALLAST)
    if filled != count:
        stage.report.violation("lost", f"{filled:,} of {count:,} jobs came through the upgrade with their new column")
