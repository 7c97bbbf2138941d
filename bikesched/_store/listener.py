"""Receiving notifications, and detecting when they do not arrive."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

import anyio

from bikesched._base.errors import BikeschedError, DatabaseUnavailable
from bikesched._base.retries import FailingLoops, Retries, error_text
from bikesched._store.connector import Connector
from bikesched._store.database import Database
from bikesched._store.notifications import Notification, parse_notification
from bikesched._store.session import Connection, Session

logger = logging.getLogger("bikesched")

ECHO_TIMEOUT = 1.0
LONGEST_PAUSE = 2.0  # between tries to connect; the node polls meanwhile


class Listener:
    """Keeps a LISTEN connection open, tests it with an echo, and lends it to the pool.

    Attributes:
        receiving: Whether notifications can be counted on right now.
        asks_callers: Whether this node keeps callers' transactions notifying. See `sql/functions/silent_callers.sql`.
    """

    def __init__(
        self,
        connector: Connector,
        database: Database,
        node_id: UUID,
        works: bool,
        node_timeout: float,
        on_notification: Callable[[Notification], None],
        on_change: Callable[[], None],
    ) -> None:
        """A node that does not work is told only of ended jobs. `on_change` is called when `receiving` is set."""
        self.receiving = False
        self.asks_callers = False
        self._spare = database.for_engine.spare
        self._in_use = self._spare.in_use
        self._has_own_dsn = connector is not database.connector
        self._failing = FailingLoops()
        self._connector = connector
        self._database = database
        self._node_id = node_id
        self._echo_channel = f"{database.channel}_{secrets.token_hex(8)}"
        self._channels = [f"{database.channel}_ended", *([database.channel] if works else [])]
        self._interval = node_timeout / 3
        self._on_notification = on_notification
        self._on_change = on_change
        self._connection: Connection | None = None
        self._echo = asyncio.Event()
        self._lost = asyncio.Event()
        self._warned_of_silence = False

    @property
    def problem(self) -> str | None:
        """Why the connection to `listen_dsn` cannot be opened. The database's own outage shows by itself."""
        return next(iter(self._failing.reasons(0)), None) if self._has_own_dsn else None

    async def connect(self) -> None:
        connection = await self._connector.open(min(max(self._interval, 1), 10))
        try:
            # A pooler may leave a LISTEN on a backend that serves others. So behind one, wait for an echo first.
            await self._listen(connection, [*([] if self._connector.pooled else self._channels), self._echo_channel])
        except BaseException as error:
            connection.terminate()
            if isinstance(error, Exception):
                raise DatabaseUnavailable(f"cannot LISTEN on {self._connector}: {error_text(error)}") from error
            raise
        self._lost = lost = asyncio.Event()
        connection.add_termination_listener(lambda _: lost.set())
        self._connection = connection
        if not (self._has_own_dsn or self._connector.pooled):  # `listen_dsn` may have a role without grants
            self._spare.connection = connection
        self._set_receiving(not self._connector.pooled)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
            self._connection, self._spare.connection, self.asks_callers = None, None, False

    async def ask_callers_to_notify(self, wanted: bool) -> None:
        """Sets `asks_callers`, unless a caller is just testing the lock or the connection has failed."""
        if wanted != self.asks_callers and self.receiving and (connection := self._connection) is not None:
            table_oid = int(self._database.channel.rpartition("_")[2])
            try:
                async with self._in_use:
                    session = self._session(connection)
                    [row] = await session.fetch("ask_for_notifications", table_oid, wanted, self._node_id)
                self.asks_callers = row["asking"] and connection is self._connection
            except Exception:
                connection.terminate()

    async def run(self) -> None:
        while True:
            if self._connection is None:
                await self._reconnect()
            assert self._connection is not None
            if await self._probe(self._connection):
                if self._warned_of_silence and self._connector.pooled:
                    self.close()
                    return self._database.for_engine.grow()  # into the listener's place
                with anyio.move_on_after(self._interval):
                    await self._lost.wait()
            if self._connection.is_closed():
                logger.warning("the connection that listens for notifications was lost; opening another")
                self.close()
                self._database.drop_idle()
                self._set_receiving(False)

    async def _reconnect(self) -> None:
        with Retries(self._failing, "LISTEN for notifications", 0.05, min(self._interval, LONGEST_PAUSE)) as retries:
            while True:
                try:
                    await self.connect()
                    return retries.succeeded()
                except BikeschedError as error:
                    await retries.wait_after(error)

    async def _probe(self, connection: Connection) -> bool:
        """Send an echo from another connection, like a real notification. Returns whether `connection` is alive."""
        self._echo.clear()
        sent = False
        with suppress(Exception):  # a failure to send the echo must not end the node
            async with asyncio.timeout(self._interval / 2 + ECHO_TIMEOUT) as limit:
                await self._database.for_engine.run(lambda session: session.fetch("echo", self._echo_channel), 0)
                sent = True
                limit.reschedule(asyncio.get_running_loop().time() + min(ECHO_TIMEOUT, self._interval / 2))
                await self._echo.wait()
        try:
            if not self._echo.is_set():  # make a round trip: an echo that is only late arrives before its answer
                async with self._in_use:
                    await self._session(connection).guard(connection.execute("SELECT"))
                await asyncio.sleep(0)
            if sent and self._echo.is_set() and not self.receiving:
                await self._listen(connection, self._channels)
        except Exception:
            connection.terminate()
            return False
        if sent and not self._echo.is_set() and not self._warned_of_silence:
            self._warned_of_silence = True
            logger.warning(
                "LISTEN delivers nothing here, as behind a pooler in transaction mode, so this node polls instead. "
                "For instant dispatch, pass a direct connection as listen_dsn"
            )
        if sent and self.receiving != self._echo.is_set():
            self._set_receiving(not self.receiving)
        return True

    async def _listen(self, connection: Connection, channels: list[str]) -> None:
        for channel in channels:
            async with self._in_use:
                await self._session(connection).guard(connection.add_listener(channel, self._receive))

    def _session(self, connection: Connection) -> Session:
        return Session(connection, self._database.schema, max(self._interval / 2, 0.25))

    def _set_receiving(self, receiving: bool) -> None:
        self.receiving = receiving
        self._on_change()  # notifications may have been missed, whichever way it changed

    def _receive(self, connection: object, pid: int, channel: str, message: object) -> None:
        if channel == self._echo_channel:
            self._echo.set()
        elif (notification := parse_notification(str(message))) is not None:
            self._on_notification(notification)
