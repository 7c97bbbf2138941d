"""Creating, finding and verifying the tables."""

import asyncio
import os
import signal

import pytest

from bikesched import JobNotFound, SchemaError
from tests.node.worker import handlers, round_trip
from tests.support.waiting import until

# Imports once and forks, which costs a tenth of ten interpreters. Each process starts a node and says so.
TEN_PROCESSES = """
import asyncio, os, sys
from bikesched import Bikesched

async def main():
    async with Bikesched(f"{sys.argv[1]}application_name={os.getpid()}", work=False):
        os.write(1, b"started\\n")

for _ in range(10):
    if os.fork() == 0:
        asyncio.run(main())
        os._exit(0)
for _ in range(10):
    os.wait()
"""


async def test_without_migrate_the_tables_are_only_verified(make_node, db):
    node = make_node(migrate=False)
    with pytest.raises(SchemaError, match=r"are missing.*migrate=False"):
        await node.start()
    assert await db.fetchval("SELECT to_regclass('bikesched_jobs')") is None
    await node.migrate()
    await node.migrate()
    await node.start()


async def test_tables_from_a_newer_release_are_refused(make_node, db):
    await make_node().migrate()
    await db.execute("INSERT INTO bikesched_migrations VALUES (999, now(), 998)")
    for migrate in (True, False):
        with pytest.raises(SchemaError, match=r"version 999, from a newer release.*Upgrade"):
            await make_node(migrate=migrate).start()


async def test_schemas_with_odd_names_are_installations_apart(make_node, db):
    names = ["Jobs", """a"b'c\\ $1 %s $$; bikesched_ü.x,y"""]
    async with make_node(schema=names[0]) as first, make_node(schema=names[1]) as second:
        second.include(handlers)
        foreign = await first.schedule("echo", idempotency_key="k")
        await round_trip(second, idempotency_key="k", connection=db)
        assert (await foreign.info()).state == "scheduled"
        with pytest.raises(JobNotFound):
            await second.job(foreign.id).info()
    found = await db.fetch("SELECT schemaname FROM pg_tables WHERE tablename = 'bikesched_jobs'")
    assert {row[0] for row in found} == set(names)


async def test_a_renamed_schema_stays_apart_from_a_new_one_under_its_old_name(make_node, db):
    await make_node(schema="jobs").migrate()
    await db.execute("ALTER SCHEMA jobs RENAME TO copy")
    with pytest.raises(SchemaError, match=r"has been renamed.*bikesched migrate"):
        await make_node(schema="copy", migrate=False).start()
    async with make_node(schema="jobs", work=False) as production:
        await db.execute("SELECT copy.bikesched_schedule('stray')")
        own = await production.schedule("echo")
        async with make_node(schema="copy") as copy:
            copy.include(handlers)
            await round_trip(copy)
        assert [(job.id, job.state) for job in await production.admin.jobs()] == [(own.id, "scheduled")]


async def test_a_node_starts_on_a_renamed_schema(make_node, db):
    await make_node(schema="jobs").migrate()
    await db.execute('ALTER SCHEMA jobs RENAME TO "Old jobs"')
    async with make_node(schema="Old jobs") as node:
        node.include(handlers)
        await round_trip(node)


async def test_the_default_schema_is_the_connections(make_node, db):
    name = await db.fetchval("SELECT current_database()")
    await db.execute(f"CREATE SCHEMA shop; ALTER DATABASE {name} SET search_path = shop, public")
    await make_node().start()
    assert await db.fetchval("SELECT schemaname FROM pg_tables WHERE tablename = 'bikesched_jobs'") == "shop"


async def test_nodes_that_race_to_create_a_schema_all_start(make_node):
    await asyncio.gather(*(make_node(schema="new", work=False).start() for _ in range(4)))


async def test_ten_processes_start_on_an_empty_database_and_the_one_that_migrates_is_killed(spawn, dsn, db):
    waiting = """SELECT application_name::int AS process, pid FROM pg_stat_activity
                 WHERE datname = current_database() AND wait_event_type = 'Lock' ORDER BY wait_event = 'advisory'"""

    async def all_waiting():
        await db.execute("SELECT pg_stat_clear_snapshot()")
        return len(rows := await db.fetch(waiting)) == 10 and rows

    await db.execute("BEGIN; CREATE TABLE bikesched_nodes ()")  # holds the migration up half way
    processes = spawn("-c", TEN_PROCESSES, dsn + ("&" if "?" in dsn else "?"))
    migrating, *_ = await until(all_waiting, 60)
    os.kill(migrating["process"], signal.SIGKILL)
    await db.execute(f"SELECT pg_terminate_backend({migrating['pid']}); ROLLBACK")
    assert await processes.wait(60) == 0
    assert processes.output == "started\n" * 9
    assert await db.fetchval("SELECT count(*) FROM bikesched_migrations") == 1
