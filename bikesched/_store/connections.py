"""The open connections of a pool: opened when needed, and closed when they have been idle for a while."""

from __future__ import annotations

import asyncio
import contextvars
import time

from bikesched._base.errors import DatabaseError, DatabaseUnavailable, UsageError
from bikesched._store.connector import Connector
from bikesched._store.session import Connection

IDLE_TIMEOUT = 30.0  # seconds


class Connections:
    """The connection that was used last is used first, so that the others stay idle and can be closed.

    The engine keeps one however long it is idle, since a new one must first compile and plan our functions.
    """

    def __init__(self, connector: Connector, for_engine: bool) -> None:
        self._connector = connector
        self._keep = 1 if for_engine else 0
        self._for_engine = for_engine
        self._idle: list[tuple[Connection, float]] = []  # each with the time since when, the oldest first
        self._busy: set[Connection] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    @property
    def in_use(self) -> int:
        return len(self._busy)

    async def take(self, timeout: float) -> Connection:
        while self._idle:
            if not (connection := self._idle.pop()[0]).is_closed():
                break
        else:
            connection = await self._open(timeout)
        self._busy.add(connection)
        return connection

    def put(self, connection: Connection) -> None:
        self._busy.discard(connection)
        if connection.is_closed():
            return
        if self._closed or connection.is_in_transaction():
            connection.terminate()
            return
        self._idle.append((connection, time.monotonic()))
        if self._timer is None:
            self._close_expired()

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop()[0].terminate()

    def close(self) -> None:
        self._closed = True
        self.drop_idle()
        for connection in self._busy:
            connection.terminate()
        if self._timer is not None:
            self._timer.cancel()

    def _close_expired(self) -> None:
        self._timer = None
        while self._idle and len(self._idle) + len(self._busy) > self._keep:
            if (left := self._idle[0][1] + IDLE_TIMEOUT - time.monotonic()) > 0:
                # An empty context, so that the timer keeps no job's context variables alive.
                loop, context = asyncio.get_running_loop(), contextvars.Context()
                self._timer = loop.call_later(left, self._close_expired, context=context)
                return
            self._idle.pop(0)[0].terminate()

    async def _open(self, timeout: float) -> Connection:
        if not self._closed:
            try:
                # A server that hangs is given up on early, because its standby may be next in the DSN.
                connection = await self._connector.open(min(timeout, 10), for_engine=self._for_engine)
            except DatabaseError as error:
                # Connecting worked at start(), so even a refused password may be temporary, as during a rotation.
                raise DatabaseUnavailable(str(error)) from None
            if not self._closed:
                return connection
            connection.terminate()
        raise UsageError("bikesched has been stopped")
