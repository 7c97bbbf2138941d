"""bikesched's tables inside a real Alembic project."""

import asyncio
import io

import psycopg
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from bikesched.contrib.alembic import include_name, include_object, migration_sql

ENV = """
from alembic import context

if context.is_offline_mode():
    context.configure(url="postgresql+psycopg://", literal_binds=True)
else:
    context.configure(connection=context.config.attributes["connection"])
with context.begin_transaction():
    context.run_migrations()
"""
REVISION = """
from alembic import op
from bikesched.contrib import alembic as bikesched_alembic

revision, down_revision = "1", None

def upgrade():
    bikesched_alembic.upgrade(schema={schema!r})
    op.execute("CREATE TABLE orders (id integer)")
"""
FUNCTIONS = """SELECT proname, replace(prosrc, E'\\t', '    '), cardinality(proconfig) FROM pg_proc
    WHERE pronamespace = to_regnamespace(quote_ident($1)) ORDER BY 1, 2"""


def upgrade(folder, schema, connection=None):
    (folder / "versions").mkdir()
    (folder / "env.py").write_text(ENV)
    (folder / "versions" / "1.py").write_text(REVISION.format(schema=schema))
    config = Config(output_buffer=(script := io.StringIO()), attributes={"connection": connection})
    config.set_main_option("script_location", str(folder))
    command.upgrade(config, "head", sql=connection is None)
    return script.getvalue()


def blocking_engine(dsn):
    return create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(dsn))


@pytest.mark.parametrize(("how", "schema"), [("asyncpg", None), ("psycopg", "50% :it's $$"), ("offline", "jobs")])
async def test_a_revision_makes_the_same_tables_as_a_node(how, schema, tmp_path, dsn, db, make_node):
    if how == "asyncpg":
        engine = create_async_engine("postgresql+asyncpg://", connect_args={"dsn": dsn})
        async with engine.begin() as connection:
            await connection.run_sync(lambda blocking: upgrade(tmp_path, schema, blocking))
        await engine.dispose()
    elif how == "psycopg":
        with (engine := blocking_engine(dsn)).begin() as connection:
            upgrade(tmp_path, schema, connection)
        engine.dispose()
    else:
        await db.execute(upgrade(tmp_path, schema))
    assert await db.fetchval("SELECT to_regclass('public.orders')") is not None
    await db.execute(migration_sql(schema))  # a second time, it does nothing

    await make_node(schema="by_node").migrate()
    assert await db.fetch(FUNCTIONS, schema or "public") == await db.fetch(FUNCTIONS, "by_node")
    node = make_node(schema=schema, migrate=False)

    @node.handler("double")
    async def double(job):
        return await job.step("double", lambda: job.payload * 2)

    await node.start()
    assert await (await node.schedule("double", 2)).result(20) == 4


@pytest.mark.parametrize("option", [{"include_name": include_name}, {"include_object": include_object}])
async def test_autogenerate_leaves_our_tables_alone_and_only_ours(option, make_node, dsn, db):
    await make_node().migrate()
    await db.execute("CREATE TABLE forgotten (id integer)")

    def proposals():
        with (engine := blocking_engine(dsn)).connect() as connection:
            changes = compare_metadata(MigrationContext.configure(connection, opts=option), MetaData())
        engine.dispose()
        return [(action, table.name) for action, table in changes]

    assert await asyncio.to_thread(proposals) == [("remove_table", "forgotten")]
