"""The queries of the health check and of `bikesched doctor`."""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress
from datetime import timedelta
from typing import TypedDict, cast

import asyncpg

from bikesched._base.errors import DatabaseError
from bikesched._store.connector import Connector
from bikesched._store.database import Database
from bikesched._store.jobs import JobStore


class ServerFacts(TypedDict):
    version: str
    fsync: str
    synchronous_commit: str
    autovacuum: str
    sees_all_sessions: bool


class OldTransaction(TypedDict):
    holder: str  # Its process or its prepared transaction, in words.
    age: timedelta
    remedy: str  # The statement that ends it.


class BloatedTable(TypedDict):
    name: str
    dead: int
    live: int
    size: str


async def ping(database: Database) -> None:
    """Read one of bikesched's tables, with no retry."""
    await database.for_callers.run(lambda session: session.fetch("schema_version"), deadline=0)


async def server_facts(store: JobStore) -> ServerFacts:
    [row] = await store.run(lambda session: session.fetch("server_facts"))
    return cast(ServerFacts, row)


async def old_transactions(store: JobStore, older_than: timedelta) -> list[OldTransaction]:
    """The transactions that keep vacuum from removing dead rows, oldest first."""
    return cast(list[OldTransaction], await store.run(lambda session: session.fetch("old_transactions", older_than)))


async def bloated_tables(store: JobStore, min_dead_rows: int) -> list[BloatedTable]:
    """Those of bikesched's tables that have more dead rows than live ones, and more than `min_dead_rows`."""
    rows = await store.run(lambda session: session.fetch("bloated_tables", session.schema, min_dead_rows))
    return cast(list[BloatedTable], rows)


async def notification_arrives(store: JobStore, listen_to: Connector, timeout: float) -> bool:
    """Listen on a new connection, notify from another, and wait for the notification.

    Raises:
        DatabaseError: It cannot connect or listen.
    """
    arrived, channel = asyncio.Event(), f"bikesched_doctor_{secrets.token_hex(8)}"
    connection = await listen_to.open()
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await connection.add_listener(channel, lambda *_: arrived.set())
                await store.run(lambda session: session.fetch("echo", channel))
                await arrived.wait()
    except asyncpg.PostgresError as error:
        raise DatabaseError(str(error)) from error
    finally:
        connection.terminate()
    return arrived.is_set()
