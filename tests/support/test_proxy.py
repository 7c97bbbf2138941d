import asyncio
import time

import asyncpg
import pytest

from tests.support.waiting import until

LOST = (OSError, asyncpg.PostgresConnectionError, asyncpg.InterfaceError)


async def test_cut_closes_and_refuses_until_restored(proxy):
    connection = await asyncpg.connect(proxy.dsn)
    proxy.cut()
    await until(connection.is_closed)
    with pytest.raises(LOST):
        await asyncpg.connect(proxy.dsn)
    proxy.restore()
    await (await asyncpg.connect(proxy.dsn)).close()


async def test_freeze_holds_existing_connections_until_restored(proxy):
    connection = await asyncpg.connect(proxy.dsn)
    proxy.freeze(existing_only=True)
    query = asyncio.create_task(connection.fetchval("SELECT 1"))
    await (await asyncpg.connect(proxy.dsn)).close()
    assert not (await asyncio.wait([query], timeout=0.1))[0]
    proxy.restore()
    assert await query == 1
    await connection.close()


async def test_a_request_whose_answer_is_dropped_has_committed(proxy, db):
    await db.execute("CREATE TABLE notes (note text)")
    connection = await asyncpg.connect(proxy.dsn)
    proxy.drop_next_answer(containing=b"needle")
    await connection.execute("INSERT INTO notes VALUES ($1)", "hay")
    with pytest.raises(LOST):
        await connection.execute("INSERT INTO notes VALUES ($1)", "needle")
    assert (await db.fetchval("SELECT count(*) FROM notes"), proxy.answers_dropped) == (2, 1)


async def test_latency_delays_a_round_trip(proxy):
    connection = await asyncpg.connect(proxy.dsn)
    proxy.latency = 0.1
    began = time.monotonic()
    await connection.execute("SELECT 1")
    assert time.monotonic() - began >= 0.1
    connection.terminate()
