"""What `start()` accepts, and how it explains what it does not."""

import asyncio
import traceback
from pathlib import Path

import asyncpg
import pytest

from bikesched import Bikesched, DatabaseError, DatabaseUnavailable, Embedded, InvalidArgument, UsageError
from tests.node.worker import handlers, round_trip
from tests.support.databases import dsn_with
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("database", 5432),
        ("database", "mysql://localhost/shop"),
        ("database", Path("data")),
        ("database", Embedded),
        ("schema", ""),
        ("schema", "s" * 64),
        ("node_name", 1),
        ("work", "no"),
        ("slots", 0),
        ("queues", "mail"),
        ("queues", []),
        ("node_timeout", 0),
        ("poll_interval", None),
        ("shutdown_timeout", -1),
        ("retention", "7d"),
        ("failed_retention", float("inf")),
        ("history", True),
        ("statement_timeout", 0),
        ("migrate", None),
        ("listen_dsn", "localhost"),
        ("serializer", object()),
        ("max_payload", 2**40),
    ],
)
def test_a_wrong_setting_is_named(name, value):
    with pytest.raises(InvalidArgument, match=name):
        Bikesched(**{name: value})


async def test_a_pool_is_refused_with_what_to_pass_instead():
    with pytest.raises(InvalidArgument, match="must be a DSN, an async function"):
        Bikesched(asyncpg.create_pool())


async def test_the_environment_is_read_at_start(dsn, monkeypatch):
    monkeypatch.delenv("BIKESCHED_DSN", raising=False)
    node = Bikesched()
    node.include(handlers)
    with pytest.raises(UsageError, match="not started"):
        await node.schedule("echo")
    with pytest.raises(InvalidArgument, match="BIKESCHED_DSN"):
        await node.start()
    monkeypatch.setenv("BIKESCHED_DSN", dsn.replace("postgresql://", "postgresql+psycopg://") + "\r\n")
    async with node:
        await round_trip(node)
        with pytest.raises(UsageError, match="started already"):
            await node.start()


async def test_an_unreachable_database_is_named_and_a_later_start_works(proxy, make_node):
    node = make_node(proxy.dsn)
    node.include(handlers)
    proxy.cut()
    with pytest.raises(DatabaseUnavailable, match=f"cannot connect to .*127.0.0.1:{proxy.port}"):
        await node.start()
    proxy.restore()
    await node.start()
    await round_trip(node)


async def test_an_embedded_server_serves_a_node_and_a_wrong_password_is_never_shown(tmp_path, caplog):
    async with Bikesched(Embedded(tmp_path)) as node, Embedded(tmp_path).running() as dsn:
        node.include(handlers)
        await round_trip(node)
        admin = await asyncpg.connect(dsn)
        rules = next(tmp_path.rglob("pg_hba.conf"))
        rules.write_text("local all guest scram-sha-256\n" + rules.read_text())
        await admin.execute("CREATE ROLE guest LOGIN PASSWORD 'right'; SELECT pg_reload_conf()")
        await admin.close()
        guest = Bikesched(dsn_with(dsn, user="guest", password="hunter2"))

        async def refusal():
            with pytest.raises(DatabaseError) as caught:
                await guest.start()
            return "password authentication failed" in str(caught.value) and caught.value

        error = await until(refusal)  # the server reloads in its own time
    assert not isinstance(error, DatabaseUnavailable)
    assert "hunter2" not in "".join(traceback.format_exception(error)) + repr(guest) + caplog.text


async def test_each_missing_privilege_is_named_and_the_documented_ones_suffice(make_node, dsn, db, role):
    node = make_node(dsn_with(dsn, user=role, password="secret"), schema="jobs")
    node.include(handlers)
    with pytest.raises(DatabaseError, match="CREATE privilege"):
        await node.start()
    await make_node(schema="jobs").migrate()
    for message, grant in [
        ("lacks the USAGE privilege on jobs", "USAGE ON SCHEMA jobs"),
        ("the SELECT privilege on bikesched_", "SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA jobs"),
        ("lacks the DELETE privilege", "DELETE ON ALL TABLES IN SCHEMA jobs"),
    ]:
        with pytest.raises(DatabaseError, match=message):
            await node.start()
        await db.execute(f"GRANT {grant} TO {role}")
    async with node:
        await round_trip(node)


async def test_stop_or_a_cancel_ends_a_start_that_hangs(proxy, make_node):
    node = make_node(proxy.dsn)
    proxy.freeze()
    starting = asyncio.create_task(node.start())
    await asyncio.sleep(0.05)
    await asyncio.wait_for(node.stop(), 5)
    with pytest.raises(UsageError, match="stopped before it had started"):
        await starting
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(node.start(), 0.05)
    proxy.restore()
    await node.start()


async def test_a_connection_function_may_depend_on_the_nodes_loop(make_node, dsn, db):
    loop = asyncio.get_running_loop()

    async def connect():
        await loop.run_in_executor(None, lambda: asyncio.run(asyncio.sleep(0.01)))  # as a cloud's token client does
        return await asyncpg.connect(dsn)

    async with make_node(connect, node_timeout=2) as node:
        node.include(handlers)
        await round_trip(node)
        await until(lambda: db.fetchval("SELECT seen_at > started_at FROM bikesched_nodes"))


async def test_a_connection_function_must_return_a_connection(make_node, dsn):
    async def connect():
        return dsn

    with pytest.raises(InvalidArgument, match="must return a new asyncpg connection"):
        await make_node(connect).start()


async def test_the_databases_own_defaults_do_not_matter(make_node, db):
    name = await db.fetchval("SELECT current_database()")
    for setting in (
        "default_transaction_isolation = serializable",
        "timezone = 'Asia/Kathmandu'",
        "datestyle = german",
    ):
        await db.execute(f"ALTER DATABASE {name} SET {setting}")
    async with make_node() as node:
        node.include(handlers)
        await round_trip(node, delay=0.01)
