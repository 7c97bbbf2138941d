"""The open connections of a pool: opened when needed, and closed when they have been idle for a while."""

from __future__ import annotations

import asyncio
import contextvars
import math
import time
from contextlib import suppress

from bikesched._base.errors import DatabaseError, DatabaseUnavailable, UsageError
from bikesched._store.connector import Connector
from bikesched._store.session import Connection

IDLE_TIMEOUT = 20.0  # seconds; less than the interval of recovery and retention, which would keep a second one in use
GRACE = 0.02  # seconds; about what it takes to connect, and to compile and plan our functions
BURST_GAP = 1.0  # seconds without a shortage of connections, after which the next one gets the grace again


class Connections:
    """The oldest connection is used first, so that it stays warm while the others stay idle and can be closed.

    The engine keeps that one however long it is idle.
    """

    def __init__(self, connector: Connector, for_engine: bool) -> None:
        self.in_use = 0
        self._connector = connector
        self._for_engine = for_engine
        self._idle_since: dict[Connection, float] = {}  # all of them, the oldest first; infinite while one is in use
        self._returned = asyncio.Event()
        self._last_shortage = self._grace_ends = -math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    async def take(self, timeout: float) -> Connection:
        connection = self._first_idle()
        if connection is None and self._for_engine and self.in_use == 1:
            connection = await self._wait_for_the_only_one()
        if connection is None:
            connection = await self._open(timeout)
        self._idle_since[connection] = math.inf
        self.in_use += 1
        return connection

    def put(self, connection: Connection) -> None:
        """Take a connection back, or adopt a new one."""
        self.in_use -= connection in self._idle_since
        self._idle_since[connection] = time.monotonic()
        self._returned.set()
        if self._closed or connection.is_closed() or connection.is_in_transaction():
            self._drop(connection)
        elif self._timer is None:
            self._close_expired()

    def drop_idle(self) -> None:
        while (connection := self._first_idle()) is not None:
            self._drop(connection)

    def close(self) -> None:
        self._closed = True
        for connection in self._idle_since:
            connection.terminate()
        if self._timer is not None:
            self._timer.cancel()

    def _first_idle(self) -> Connection | None:
        for connection, since in list(self._idle_since.items()):
            if since < math.inf:
                if not connection.is_closed():
                    return connection
                self._drop(connection)
        return None

    async def _wait_for_the_only_one(self) -> Connection | None:
        """An idle node's periodic statements meet now and then. That is no reason to open a second connection."""
        now = time.monotonic()
        if now > self._last_shortage + BURST_GAP:
            self._grace_ends = now + GRACE
        self._last_shortage = now
        with suppress(TimeoutError):
            async with asyncio.timeout(self._grace_ends - now):
                while self.in_use and self._first_idle() is None:
                    self._returned.clear()
                    await self._returned.wait()
        return self._first_idle()

    def _drop(self, connection: Connection) -> None:
        del self._idle_since[connection]
        connection.terminate()

    def _close_expired(self) -> None:
        now, next_expiry = time.monotonic(), math.inf
        for connection, since in list(self._idle_since.items())[1 if self._for_engine else 0 :]:
            if since + IDLE_TIMEOUT <= now:
                self._drop(connection)
            else:
                next_expiry = min(next_expiry, min(since, now) + IDLE_TIMEOUT)
        self._timer = None
        if next_expiry < math.inf:  # an empty context, so that the timer keeps no job's context variables alive
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(next_expiry - now, self._close_expired, context=contextvars.Context())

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
