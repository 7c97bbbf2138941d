"""What a role needs where PUBLIC has nothing, and what Supabase's API roles must not get."""

import re
from contextlib import suppress

import asyncpg
import pytest

from bikesched import DatabaseError
from bikesched._store.scripts import upgrade_statement
from tests.node.worker import handlers, round_trip
from tests.support.databases import dsn_with
from tests.support.processes import PROJECT

INSTALL = "import asyncio, sys, bikesched; asyncio.run(bikesched.Bikesched(sys.argv[1], schema=sys.argv[2]).migrate())"
GRANTS_OF_VERSION_1 = """
    GRANT USAGE ON SCHEMA {schema} TO {role};
    GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role}
"""
OPEN_TO = """
    SELECT relname::text FROM pg_class
    WHERE relname LIKE 'bikesched%' AND CASE relkind
        WHEN 'r' THEN has_table_privilege($1, oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER')
        WHEN 'S' THEN has_sequence_privilege($1, oid, 'USAGE, SELECT, UPDATE') END
    UNION ALL
    SELECT proname FROM pg_proc WHERE proname LIKE 'bikesched%' AND has_function_privilege($1, oid, 'EXECUTE')
"""


@pytest.fixture
async def supabase(db):
    """Roles belong to the whole server, so these stay for other tests. They get nothing outside this database."""
    for name in ("anon", "authenticated"):
        with suppress(asyncpg.DuplicateObjectError, asyncpg.UniqueViolationError):
            await db.execute(f"CREATE ROLE {name} NOLOGIN NOINHERIT")
    for kind in ("TABLES", "FUNCTIONS", "SEQUENCES"):
        await db.execute(f"ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON {kind} TO anon, authenticated")
    await db.execute("CREATE TABLE orders (); CREATE FUNCTION total() RETURNS int RETURN 1")


async def works_as(role, make_node, dsn, schema):
    async with make_node(dsn_with(dsn, user=role, password="secret"), schema=schema, migrate=False, history=60) as node:
        node.include(handlers)
        await round_trip(node)
        await node.publish("paid", "1")
        assert len((await node.admin.jobs()).items) == 1


@pytest.mark.parametrize("grants_from", ["the manual", "the error"])
async def test_the_grants_suffice_where_public_has_nothing(make_node, dsn, db, role, grants_from):
    database = await db.fetchval("SELECT current_database()")
    await db.execute("ALTER DEFAULT PRIVILEGES REVOKE ALL ON FUNCTIONS FROM PUBLIC")
    await db.execute("ALTER DEFAULT PRIVILEGES REVOKE ALL ON TYPES FROM PUBLIC")
    await make_node(schema="jobs").migrate()
    for target in (f"DATABASE {database}", "SCHEMA public", "LANGUAGE plpgsql, sql"):
        await db.execute(f"REVOKE ALL ON {target} FROM PUBLIC")
    with pytest.raises(DatabaseError, match="CONNECT privilege"):
        await works_as(role, make_node, dsn, "jobs")
    if grants_from == "the manual":
        grants = "".join(re.findall("^GRANT .*", (PROJECT / "docs/configuration.md").read_text(), re.MULTILINE))
        await db.execute(grants.replace("TO app", f"TO {role}").replace("shop", database))
    else:
        await db.execute(f"GRANT CONNECT ON DATABASE {database} TO {role}")
        with pytest.raises(DatabaseError, match="EXECUTE") as raised:
            await works_as(role, make_node, dsn, "jobs")
        await db.execute("".join(re.findall("GRANT [^;]*;", str(raised.value))))
    await works_as(role, make_node, dsn, "jobs")


@pytest.mark.parametrize("upgraded", [False, True])
@pytest.mark.parametrize("by", ["migrate()", "one statement"])
async def test_supabases_api_roles_get_nothing(supabase, make_node, dsn, db, role, spawn, version_1, upgraded, by):
    if upgraded:
        assert await spawn("-c", INSTALL, dsn, "public", cwd=version_1, env={"PYTHONPATH": version_1}).wait() == 0
        await db.execute(GRANTS_OF_VERSION_1.format(schema="public", role=role))
        assert await db.fetch(OPEN_TO, "anon")
    await (make_node().migrate() if by == "migrate()" else db.execute(upgrade_statement(None)))
    assert await db.fetch(OPEN_TO, "anon") == await db.fetch(OPEN_TO, "authenticated") == []
    assert await db.fetchval("SELECT has_table_privilege('anon', 'orders', 'SELECT')")
    assert await db.fetchval("SELECT has_function_privilege('anon', 'total()', 'EXECUTE')")
    if upgraded:
        await works_as(role, make_node, dsn, "public")


async def test_a_schema_that_the_api_cannot_reach_needs_no_further_grant(supabase, make_node, dsn, db, role):
    await make_node(schema="jobs").migrate()
    await db.execute(GRANTS_OF_VERSION_1.format(schema="jobs", role=role))
    await works_as(role, make_node, dsn, "jobs")
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await db.execute("SET LOCAL ROLE anon; SELECT jobs.bikesched_now()")
