import traceback

import asyncpg
import pytest

from bikesched._base.errors import DatabaseError, DatabaseUnavailable
from bikesched._store.connect_errors import explain_connect
from bikesched._store.dsn import parse_dsn
from tests.support.databases import dsn_with, keywords_of
from tests.support.proxy import Proxy


def with_hosts(*proxies):
    return proxies[0].dsn.replace(f"127.0.0.1:{proxies[0].port}", ",".join(f"127.0.0.1:{p.port}" for p in proxies))


async def failure_of(connecting):
    with pytest.raises(DatabaseError) as raised:
        await connecting
    assert "hunter2" not in "".join(traceback.format_exception(raised.value, limit=0))
    assert raised.value.__context__ is None
    return raised.value


async def test_options_reach_the_server(dsn):
    text = dsn_with(dsn, options="-c work_mem=7MB", application_name="my shop", connect_timeout=5, keepalives=1)
    connection = await parse_dsn(text).connect(server_settings={"search_path": "jobs"})
    shown = [await connection.fetchval(f"SHOW {name}") for name in ("work_mem", "application_name", "search_path")]
    await connection.close()
    assert shown == ["7MB", "my shop", "jobs"]


@pytest.mark.parametrize("fault", [Proxy.cut, Proxy.freeze])
async def test_a_dead_host_leaves_time_for_the_next_and_goes_last(dsn, proxy, fault):
    with Proxy(dsn) as dead:
        fault(dead)
        parsed = parse_dsn(with_hosts(dead, proxy))
        await (await parsed.connect(timeout=2)).close()
        dead.restore()
        connection = await parsed.connect(timeout=10)
        dead.cut()
        assert await connection.fetchval("SELECT 1") == 1
        await connection.close()


async def test_several_hosts_want_one_that_can_write(db, proxy):
    await db.execute(f"ALTER DATABASE {keywords_of(proxy.dsn)['dbname']} SET default_transaction_read_only = on")
    error = await failure_of(parse_dsn(with_hosts(proxy, proxy)).connect())
    assert isinstance(error, DatabaseUnavailable)
    assert "read-write" in str(error)
    await (await parse_dsn(with_hosts(proxy, proxy) + "&target_session_attrs=prefer-standby").connect()).close()


async def test_a_silent_server_times_out(proxy):
    proxy.freeze()
    error = await failure_of(parse_dsn(dsn_with(proxy.dsn, password="hunter2", connect_timeout=0.1)).connect())
    assert isinstance(error, DatabaseUnavailable)
    assert f"127.0.0.1:{proxy.port}" in str(error)
    assert "timed out" in str(error)


async def test_a_missing_server_is_worth_retrying(tmp_path):
    error = await failure_of(parse_dsn(f"host={tmp_path} password=hunter2").connect())
    assert isinstance(error, DatabaseUnavailable)


@pytest.mark.parametrize("change", [{"database": "absent"}, {"user": "absent", "password": "hunter2"}])
async def test_a_refusal_is_not_worth_retrying(dsn, change):
    error = await failure_of(parse_dsn(dsn_with(dsn, **change)).connect())
    assert type(error) is DatabaseError
    assert '"absent"' in str(error)


async def test_channel_binding_never_falls_back_to_an_unverified_server(proxy):
    text = dsn_with(proxy.dsn, sslmode=None, channel_binding="require")
    assert type(await failure_of(parse_dsn(text).connect())) is DatabaseError


@pytest.mark.parametrize(
    ("raised", "kind", "cause"),
    [
        (asyncpg.CannotConnectNowError("starting up"), DatabaseUnavailable, "starting up"),
        (asyncpg.TooManyConnectionsError("too many clients"), DatabaseUnavailable, "too many clients"),
        (asyncpg.InvalidPasswordError("password authentication failed"), DatabaseError, "authentication failed"),
        (asyncpg.ProtocolViolationError("SASL authentication failed"), DatabaseError, "authentication failed"),
        (ValueError("invalid literal for int() with base 10: 'hunter2'"), DatabaseError, "invalid literal"),
        (RuntimeError("no route to postgresql://ann:hunter2@db/shop"), DatabaseError, "no route"),
    ],
)
async def test_failures_of_a_users_own_callable(raised, kind, cause):
    async def connect():
        raise raised

    error = await failure_of(explain_connect(connect, "the database"))
    assert type(error) is kind
    assert cause in str(error)
