"""Behind PgBouncer in transaction mode and in session mode."""

import asyncio
import os
import socket
from functools import partial
from uuid import uuid4

import asyncpg
import pytest
from sqlalchemy import NullPool, make_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from bikesched import JobCancelled, SchemaError
from bikesched._store import pooler
from bikesched._store.connector import Connector
from bikesched._store.dsn import parse_dsn
from tests.node.worker import handlers, round_trip
from tests.stress.servers import PGBOUNCER
from tests.support.databases import dsn_with, keywords_of
from tests.support.nodes import reaches
from tests.support.waiting import until

DEAF = "LISTEN delivers nothing"

pytestmark = pytest.mark.skipif(PGBOUNCER is None, reason="PgBouncer is not installed")


@pytest.fixture
async def pooled(proxy, spawn, tmp_path, request):
    """It reaches the server through the proxy, because it refuses root and so cannot use a private socket."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    mode, size, *more = getattr(request, "param", ("transaction", 3))
    server = keywords_of(proxy.dsn)
    login = " ".join(f"{key}={server[key]}" for key in ("user", "password") if key in server)
    lines = ["[databases]", f"{server['dbname']} = host=127.0.0.1 port={proxy.port} {login}", "[pgbouncer]"]
    lines += ["listen_addr = 127.0.0.1", f"listen_port = {port}", "unix_socket_dir =", "auth_type = any"]
    lines += [f"pool_mode = {mode}", f"default_pool_size = {size}", "server_round_robin = 1", *more]
    (tmp_path / "pgbouncer.ini").write_text("\n".join([*lines, "user = nobody" if os.geteuid() == 0 else ""]) + "\n")
    process = spawn("-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", PGBOUNCER, tmp_path / "pgbouncer.ini")
    await process.wait_for_output("process up")
    yield dsn_with(proxy.dsn, port=port)
    assert process.output.count("when not linked") <= 2, "notifications were left flowing into the pooler"


@pytest.mark.parametrize("through", ["a DSN", "a function"])
async def test_everything_works_by_polling(pooled, make_node, caplog, through):
    database = pooled if through == "a DSN" else partial(asyncpg.connect, pooled, statement_cache_size=0)
    async with (
        make_node(database, schema="jobs", node_timeout=6) as worker,
        make_node(database, schema="jobs", work=False) as producer,
    ):
        worker.include(handlers)
        await asyncio.gather(*(round_trip(producer, idempotency_key=n, delay=n / 100) for n in range(20)))
        hanging = await producer.schedule("hang")
        await reaches(hanging, "running")
        assert await hanging.cancel()
        with pytest.raises(JobCancelled):
            await hanging.result(20)
        await producer.queue("default").pause()
        paused = await producer.schedule("echo", 1)
        await round_trip(producer, queue="other")
        assert (await paused.info()).state == "scheduled"
        await producer.queue("default").resume()
        assert await paused.result(20) == 1
        await until(lambda: caplog.text.count(DEAF) >= 2)
    assert [DEAF in message for message in caplog.messages] == [True, True]  # once for each node, and nothing else


@pytest.mark.parametrize(
    ("pooled", "direct"), [(("transaction", 3), True), (("session", 20), False)], indirect=["pooled"]
)
async def test_a_node_listens_through_listen_dsn_or_a_pooler_in_session_mode(
    pooled, make_node, dsn, db, caplog, direct
):
    async with make_node(pooled, listen_dsn=dsn if direct else None) as node:
        node.include(handlers)
        await round_trip(node)
        await db.execute("BEGIN")
        handle = await node.schedule("echo", 1, connection=db)
        await asyncio.sleep(1.2)  # long enough for it to notice that no notifications arrive
        await db.execute("COMMIT")
        assert await handle.result(20) == 1
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("pooled", "direct"),
    [(("session", 20), True), (("transaction", 3), False), (("transaction", 3, "server_round_robin = 0"), False)],
    indirect=["pooled"],
)
async def test_only_session_mode_gets_session_settings_and_prepared_statements(pooled, monkeypatch, direct):
    monkeypatch.setattr(pooler, "PROBE_TIMEOUT", 30)
    connection = await Connector(parse_dsn(pooled), 7).open(30)
    settings = "SELECT current_setting('statement_timeout'), count(*) > 0 FROM pg_prepared_statements"
    assert tuple(await connection.fetchrow(settings)) == ("7s" if direct else "0", direct)
    await connection.close()


async def test_backends_that_stay_apart_by_chance_are_not_taken_for_session_mode(pooled, monkeypatch):
    async def never_shared(connection):
        return id(connection)

    monkeypatch.setattr(pooler, "_backend", never_shared)
    monkeypatch.setattr(pooler, "PROBE_TIMEOUT", 0.3)
    connector = Connector(parse_dsn(pooled), 7)
    await (await connector.open()).close()
    assert connector.pooled


DROPS_SEARCH_PATH = ("transaction", 3, "ignore_startup_parameters = search_path")


@pytest.mark.parametrize("pooled", [("transaction", 3), ("session", 20), DROPS_SEARCH_PATH], indirect=True)
async def test_other_drivers_urls_work_and_choose_the_schema(pooled, make_node, db):
    parameters = "&pgbouncer=true&connection_limit=1&socket_timeout=5&prepareThreshold=0&ApplicationName=shop"
    with pytest.raises(SchemaError, match="names no schema"):
        await make_node(f"{pooled}&schema=shop").start()
    await db.execute("CREATE SCHEMA shop; CREATE TABLE shop.orders (); CREATE TABLE public.orders ()")
    async with make_node(f"{pooled}&schema=shop{parameters}") as node:

        @node.handler("order")
        async def order(job):
            await job.transaction("insert", lambda connection: connection.execute("INSERT INTO orders DEFAULT VALUES"))

        await (await node.schedule(order)).result(20)
    assert await db.fetchval("SELECT count(*) FROM shop.orders, shop.bikesched_jobs") == 1


@pytest.mark.parametrize("pooled", [DROPS_SEARCH_PATH], indirect=True)
async def test_tables_that_were_installed_while_the_schema_was_dropped_stay_in_use(pooled, make_node, producer, db):
    await db.execute("CREATE SCHEMA shop")
    handle = await producer.schedule("echo", 1)
    async with make_node(f"{pooled}&schema=shop") as node:
        node.include(handlers)
        assert await handle.result(20) == 1


@pytest.mark.parametrize("pooled", [("transaction", 1)], indirect=True)
async def test_sqlalchemys_recipe_leaves_no_numbered_statement_for_another_process_to_collide_with(pooled, node):
    engine = create_async_engine(
        make_url(pooled).set(drivername="postgresql+asyncpg", query={}),
        poolclass=NullPool,
        connect_args={"prepared_statement_name_func": lambda: f"__asyncpg_{uuid4()}__"},
    )
    sessions = async_sessionmaker(engine)

    @node.handler("order")
    async def order(job):
        await job.transaction("publish", publish, using=sessions)

    async def publish(session):
        await node.publish("paid", "1", connection=session)

    async with sessions.begin() as session:
        handle = await node.schedule(order, connection=session)
        await node.publish("paid", "2", connection=session)
    await handle.result(20)
    async with engine.connect() as connection:
        names = (await connection.exec_driver_sql("SELECT name FROM pg_prepared_statements")).scalars().all()
    assert names
    assert not [name for name in names if name.startswith("__asyncpg_stmt_")]
