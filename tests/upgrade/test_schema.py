"""However a schema came to its version, it is the same. Releases that cannot use it leave it alone."""

import asyncio
import re
import subprocess
from pathlib import Path

import asyncpg
import pytest

from bikesched import DatabaseError, SchemaError
from bikesched._store import release
from bikesched._store.scripts import in_schema, upgrade_statement
from tests.node.worker import handlers, round_trip
from tests.stress.servers import PGBOUNCER, PgBouncer, Postgres
from tests.support.databases import dsn_with
from tests.support.waiting import until
from tests.upgrade import next_release
from tests.upgrade.next_release import NEXT, THIS

WAITING = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'jobs.bikesched_jobs'::regclass"
VERSION_1_NODE = """
import asyncio, sys
from bikesched import Bikesched

async def main():
    async with Bikesched(sys.argv[1], schema="jobs", node_name="elder", node_timeout=float(sys.argv[2])):
        print("started")
        await asyncio.sleep(float(sys.argv[3]))

asyncio.run(main())
"""


@pytest.fixture
def old_node(spawn, version_1, dsn):
    """Starts a node of version 1, which installs its tables in the schema `jobs`."""

    async def start(seconds=0, node_timeout=30):
        process = spawn("-c", VERSION_1_NODE, dsn, node_timeout, seconds, cwd=version_1, env={"PYTHONPATH": version_1})
        await process.wait_for_output("started", 60)
        assert seconds or await process.wait() == 0
        return process

    return start


@pytest.fixture
def become(tmp_path):
    """`become(NEXT)` makes this process one of the made-up next release, and `become(THIS)` takes that back."""
    own = release.SQL

    def switch(version, **options):
        next_release.become(own if version == THIS else next_release.write(tmp_path / "next", **options))

    yield switch
    switch(THIS)


@pytest.fixture
def dump(db, dsn):
    """The schema `jobs` as pg_dump shows it, without what is random."""

    async def schema():
        program = Path(await db.fetchval("SELECT setting FROM pg_config WHERE name = 'BINDIR'")) / "pg_dump"
        command = [program, "--schema-only", "--schema=jobs", dsn]
        text = (await asyncio.to_thread(subprocess.check_output, command, text=True)).strip()
        assert "CREATE TABLE jobs.bikesched_jobs" in text
        return re.sub(r"(?m)^\\(un)?restrict .*|'bikesched [-0-9a-f]{36}'", "", text)

    return schema


async def fresh_dump(db, make_node, dump):
    await db.execute("DROP SCHEMA jobs CASCADE")
    await make_node(schema="jobs").migrate()
    return await dump()


@pytest.mark.parametrize("how", ["migrate", "one statement"])
async def test_an_upgraded_schema_dumps_like_a_fresh_one(how, old_node, make_node, db, dump):
    await old_node()
    await (make_node(schema="jobs").migrate() if how == "migrate" else db.execute(upgrade_statement("jobs")))
    assert await dump() == await fresh_dump(db, make_node, dump)


@pytest.mark.parametrize("how", ["migrate", "one statement"])
async def test_the_next_release_dumps_alike_too(how, old_node, make_node, db, dump, become):
    await old_node()
    await db.execute("SELECT jobs.bikesched_schedule('old') FROM generate_series(1, 2500)")
    become(NEXT)
    await (make_node(schema="jobs").migrate() if how == "migrate" else db.execute(upgrade_statement("jobs")))
    assert await db.fetchval("SELECT count(shard) FROM jobs.bikesched_jobs") == 2500
    assert await dump() == await fresh_dump(db, make_node, dump)


async def test_the_first_migration_is_the_tables_of_version_1(old_node, db, dump):
    await old_node()
    await db.execute("""DO $$ DECLARE f text; BEGIN
        FOREACH f IN ARRAY ARRAY(SELECT oid::regprocedure::text FROM pg_proc WHERE pronamespace = 'jobs'::regnamespace
                                 AND proname NOT IN ('bikesched_place', 'bikesched_standing'))
        LOOP EXECUTE 'DROP FUNCTION IF EXISTS ' || f || ' CASCADE'; END LOOP; END $$""")
    released = await dump()
    first = "".join(step.sql for step in release.release().steps_after(0) if step.version == 1)
    await db.execute("DROP SCHEMA jobs CASCADE; CREATE SCHEMA jobs;" + in_schema("jobs", first))
    assert await dump() == released


async def test_an_upgrade_that_stops_before_its_last_transaction_can_be_run_again(old_node, make_node, db, dump):
    await old_node()
    await db.execute("ALTER TABLE jobs.bikesched_migrations ADD CONSTRAINT stuck CHECK (version = 1)")
    with pytest.raises(DatabaseError, match="stuck"):
        await make_node(schema="jobs").migrate()
    await old_node()  # it still starts
    await db.execute("ALTER TABLE jobs.bikesched_migrations DROP CONSTRAINT stuck")
    await asyncio.gather(*(make_node(schema="jobs").migrate() for _ in range(3)))
    assert await dump() == await fresh_dump(db, make_node, dump)


def test_each_function_has_one_definition_and_migrations_have_only_those_of_indexes():
    names = re.findall(r"^CREATE .*FUNCTION (\w+)", release.function_definitions(), re.MULTILINE)
    assert len(names) == len(set(names)) > 100
    migrations = "".join(step.sql for step in release.release().steps_after(1))
    # A function that an index is built on belongs to the tables, and only a migration can bring it.
    with_tables = re.findall(r"CREATE FUNCTION (\w+)", release.table_definitions())
    assert set(re.findall(r"CREATE .*FUNCTION (\w+)", migrations)) <= set(with_tables) - set(names)


async def test_what_users_built_on_the_public_functions_stays(old_node, make_node, db):
    await old_node()
    await db.execute("""CREATE FUNCTION jobs.bikesched_mine() RETURNS uuid RETURN jobs.bikesched_schedule('mine')""")
    async with make_node(schema="jobs", work=False) as node:
        assert (await node.job(await db.fetchval("SELECT jobs.bikesched_mine()")).info()).name == "mine"


async def test_a_superusers_upgrade_leaves_all_to_the_owner(make_node, db, dsn, become):
    role = f"owner_{await db.fetchval('SELECT current_database()')}"
    await db.execute(f"CREATE ROLE {role}; CREATE SCHEMA jobs AUTHORIZATION {role}")
    as_owner = dsn_with(dsn, options=f"-c role={role}")
    await make_node(as_owner, schema="jobs").migrate()
    await db.execute("ALTER FUNCTION jobs.bikesched_schedule SECURITY DEFINER")
    become(NEXT)
    await make_node(schema="jobs").migrate()
    await make_node(as_owner, schema="jobs").start()
    owners = """SELECT relowner::regrole::text FROM pg_class WHERE relnamespace = 'jobs'::regnamespace
                UNION SELECT proowner::regrole::text FROM pg_proc WHERE pronamespace = 'jobs'::regnamespace"""
    assert await db.fetchval(f"SELECT ARRAY({owners})") == [role]
    assert await db.fetchval("SELECT prosecdef FROM pg_proc WHERE proname = 'bikesched_schedule'")


async def test_a_schema_that_is_too_old_is_left_alone_without_migrate(old_node, make_node, dump):
    await old_node()
    before = await dump()
    with pytest.raises(SchemaError, match=rf"at version 1 of {THIS}.*Run `bikesched migrate`"):
        await make_node(schema="jobs", migrate=False).start()
    assert await dump() == before


@pytest.mark.parametrize("migrate", [True, False])
async def test_a_schema_that_is_too_new_is_left_alone(migrate, make_node, dump, become):
    become(NEXT, oldest_client=NEXT)
    await make_node(schema="jobs").migrate()
    before = await dump()
    become(THIS)
    with pytest.raises(SchemaError, match=rf"version {NEXT}, from a newer release.*Upgrade bikesched"):
        await make_node(schema="jobs", migrate=migrate).start()
    assert await dump() == before


async def test_an_older_node_restarts_on_the_next_schema_and_changes_nothing(make_node, dump, become):
    running = make_node(schema="jobs")
    running.include(handlers)
    await running.start()
    await round_trip(running)
    become(NEXT)
    await make_node(schema="jobs").migrate()
    before = await dump()
    become(THIS)
    await round_trip(running)
    await running.stop()
    await running.start()
    await round_trip(running)
    assert await dump() == before


async def test_a_live_old_node_prevents_the_upgrade_and_a_killed_one_does_not(old_node, make_node, db, dump):
    process = await old_node(seconds=600, node_timeout=8)
    before = await dump()
    with pytest.raises(SchemaError, match=rf"elder \(pid {process.pid}\)\. Stop those nodes"):
        await make_node(schema="jobs").start()
    with pytest.raises(asyncpg.ObjectInUseError, match="Stop those nodes"):
        await db.execute(upgrade_statement("jobs"))
    assert await dump() == before
    process.kill()
    await make_node(schema="jobs").start()


@pytest.mark.parametrize("how", ["migrate", "one statement"])
async def test_an_upgrade_behind_an_open_transaction_lets_others_pass(how, make_node, db, dsn, become):
    async with make_node(schema="jobs", work=False) as producer:
        become(NEXT)
        other = await asyncpg.connect(dsn)
        async with db.transaction():
            await producer.schedule("held", connection=db)
            upgrade = (
                make_node(schema="jobs").migrate() if how == "migrate" else other.execute(upgrade_statement("jobs"))
            )
            upgrading = asyncio.ensure_future(upgrade)
            await until(lambda: db.fetchval(WAITING))
            await asyncio.wait_for(producer.schedule("passes"), 20)
            assert not upgrading.done()
        await upgrading
        await other.close()
    assert await db.fetchval("SELECT max(version) FROM jobs.bikesched_migrations") == NEXT


async def test_a_role_without_ddl_rights_can_use_what_an_upgrade_adds(make_node, db, dsn, become):
    role = f"clerk_{await db.fetchval('SELECT current_database()')}"
    await db.execute("ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC")
    await make_node(schema="jobs").migrate()
    await db.execute(
        f"CREATE ROLE {role} LOGIN PASSWORD 'x'; GRANT USAGE ON SCHEMA jobs TO {role};"
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA jobs TO {role};"
        f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA jobs TO {role}"
    )
    as_clerk = dsn_with(dsn, options=f"-c role={role}")
    become(NEXT)
    with pytest.raises(SchemaError, match=r"cannot upgrade.*as a role that owns them"):
        await make_node(as_clerk, schema="jobs").start()
    await make_node(schema="jobs").migrate()
    async with make_node(as_clerk, schema="jobs", migrate=False) as node:
        node.include(handlers)
        await round_trip(node)


@pytest.mark.skipif(not PGBOUNCER, reason="pgbouncer is not installed")
async def test_an_upgrade_goes_through_pgbouncer(make_node, become):
    async with Postgres.fresh() as postgres, PgBouncer.before(postgres) as pooler:
        await make_node(pooler.dsn("app"), schema="jobs").migrate()
        become(NEXT)
        await asyncio.gather(*(make_node(pooler.dsn("app"), schema="jobs").migrate() for _ in range(2)))
        async with make_node(pooler.dsn("app"), schema="jobs", migrate=False) as node:
            node.include(handlers)
            await round_trip(node)


async def test_the_schedule_function_keeps_its_grants_when_it_gains_an_argument(old_node, make_node, db, role):
    await old_node()
    await db.execute(f"""ALTER FUNCTION jobs.bikesched_schedule SECURITY DEFINER;
                         REVOKE ALL ON FUNCTION jobs.bikesched_schedule FROM PUBLIC;
                         GRANT EXECUTE ON FUNCTION jobs.bikesched_schedule TO {role}""")
    rights = "SELECT proacl::text, prosecdef FROM pg_proc WHERE proname LIKE 'bikesched_schedule%'"
    before = await db.fetch(rights)
    await make_node(schema="jobs").migrate()
    assert await db.fetch(rights) == before
