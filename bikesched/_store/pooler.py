"""Finding out whether a connection goes through a pooler and in which mode, and running statements through one."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable
from typing import Any, TypeVar

import asyncpg

from bikesched._store.session import Connection, Session

T = TypeVar("T")

PROBE_TIMEOUT = 2.0


class UncachedSession(Session):
    """For SQLAlchemy's connection through a pooler: it prepares no named statements.

    SQLAlchemy's recipe for PgBouncer gives its own statements unique names, but leaves asyncpg's cache on. The cache
    numbers its names alike in every process, so they would collide on a backend that the processes share.
    """

    __slots__ = ()

    async def guard(self, statement: Awaitable[T]) -> T:
        # asyncpg has no public switch for this. `prepare(name=)` would not do, because asyncpg's own queries for the
        # array types of our arguments still go through the cache.
        connection: Any = self.connection
        enabled, connection._stmt_cache_enabled = connection._stmt_cache_enabled, False
        try:
            return await super().guard(statement)
        finally:
            connection._stmt_cache_enabled = enabled


async def through_pooler(connection: Connection) -> bool:
    """A pooler makes up the process id that it tells a client at login."""
    return await connection.execute(f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}") == "SELECT 0"


async def in_session_mode(first: Connection, second: Connection) -> bool:
    """Whether a pooler gives each of two connections a backend of its own. In doubt it says no, which is safe.

    In transaction mode the two almost always share or swap backends, which shows at once. On a busy pooler they might
    not, so the proof is a notification, which reaches only a client that keeps its backend while it is idle.
    """
    channel, notified = f"bikesched_probe_{secrets.token_hex(8)}", asyncio.Event()

    def on_notification(*_: object) -> None:
        notified.set()

    try:
        async with asyncio.timeout(PROBE_TIMEOUT):
            own = await _backend(first)
            if await _backend(first) != own or await _backend(second) == own or await _backend(first) != own:
                return False
            await first.add_listener(channel, on_notification)
            await second.execute(f"NOTIFY {channel}")
            await notified.wait()
            await first.remove_listener(channel, on_notification)
    except (TimeoutError, asyncpg.PostgresError):
        return False
    return True


async def _backend(connection: Connection) -> bytes:
    """COPY is asyncpg's one way to read a value without preparing a statement, which the pooler may not support."""
    output = bytearray()

    async def collect(data: bytes) -> None:
        output.extend(data)

    await connection.copy_from_query("SELECT pg_backend_pid()", output=collect)
    return bytes(output)
