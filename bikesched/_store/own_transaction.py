"""A transaction outside the pools, for a command that stores many jobs, all or none."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bikesched._store.connector import Connector
from bikesched._store.session import Connection


@asynccontextmanager
async def own_transaction(connector: Connector) -> AsyncIterator[Connection]:
    """A new connection in a transaction, which commits unless the block raises."""
    connection = await connector.open(for_engine=False)
    try:
        await connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        yield connection
        await connection.execute("COMMIT")
    finally:
        connection.terminate()
