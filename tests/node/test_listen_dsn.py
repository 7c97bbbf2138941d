import asyncpg
import pytest

from bikesched import WrongType
from tests.node.worker import handlers, round_trip
from tests.support.waiting import until


async def test_a_function_is_called_anew_and_its_failures_are_reported(make_node, dsn, db, caplog):
    expired, pids = False, []

    async def connect():
        if expired:
            raise asyncpg.InvalidPasswordError("the token has expired")
        connection = await asyncpg.connect(dsn)
        pids.append(connection.get_server_pid())
        return connection

    async def reasons():
        return (await node.health()).reasons

    async def recovered():
        return not await reasons()

    async with make_node(listen_dsn=connect) as node:
        node.include(handlers)
        expired = True
        await db.execute("SELECT pg_terminate_backend($1)", pids[0])
        await until(lambda: "cannot connect to the listen_dsn: the token has expired" in caplog.text)
        assert "the token has expired" in (await reasons())[0]
        assert (await node.health()).ok
        await round_trip(node, delay=0.01)
        expired = False
        await until(recovered)
        assert len(pids) == 2


async def test_what_is_no_dsn_or_connection_is_refused_by_name(make_node):
    with pytest.raises(WrongType, match="listen_dsn must be a DSN or an async function"):
        make_node(listen_dsn=5432)
    with pytest.raises(WrongType, match="listen_dsn must return a new asyncpg connection"):
        await make_node(listen_dsn=lambda: None).start()
