from datetime import UTC, datetime
from uuid import uuid4

import asyncpg

from bikesched._store.connector import Connector
from bikesched._store.dsn import parse_dsn

VALUES = {
    "boolean": True,
    "bytea": b"\0,",
    "bigint": 2**40,
    "integer": -1,
    "double precision": 0.1,
    "timestamptz": datetime(2030, 1, 2, tzinfo=UTC),
    "uuid": uuid4(),
}


async def test_a_new_connection_passes_arrays_without_looking_their_types_up(dsn, monkeypatch):
    connection = await Connector(parse_dsn(dsn), 30).open()
    monkeypatch.delattr(asyncpg.Connection, "_introspect_types")
    try:
        for name, value in VALUES.items():
            assert await connection.fetchval(f"SELECT $1::{name}[]", [value, None]) == [value, None]
    finally:
        await connection.close()
