"""A connection pool that retries an operation through outages."""

from __future__ import annotations

import asyncio
import contextvars
import copy
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import asyncpg

from bikesched._base.errors import BikeschedError, DatabaseError, DatabaseUnavailable, SchemaError
from bikesched._base.retries import FailingLoops, Retries, error_text
from bikesched._base.tasks import spawn
from bikesched._store.clock_steps import DatabaseClock
from bikesched._store.connections import Connections
from bikesched._store.connector import Connector
from bikesched._store.session import Connection, Session
from bikesched._store.spare import Spare

T = TypeVar("T")
_Release = Callable[[Connection], None]

FOREVER = math.inf
FIRST_PAUSE = 0.02
LONGEST_PAUSE = 0.25  # between tries, so that work resumes soon after the database does
SHORTEST_TIMEOUT = 1.0  # of a last try that begins just before the deadline
RESET_TIMEOUT = 1.0  # seconds for the server to cancel an abandoned statement, and to roll back

# Lost connection, lack of resources, shutdown or timeout, I/O error, read-only, idle for too long.
_OUTAGE_STATES = ("08", "53", "57", "58", "25006", "25P03")
_LOCK_TIMEOUT = "55P03"
_CLOCK_UNCHECKED = "BK001"  # see bikesched_rate_time


class KeyBusy(DatabaseError):
    """An open transaction holds an idempotency key or another row, and an operation gave way to it."""


class Pool:
    """Lends up to `size` connections, first come first served.

    An operation must never wait for a second connection, or a few of them would deadlock the pool.
    """

    def __init__(
        self,
        connector: Connector,
        schema: str,
        size: int,
        timeout: float,
        longest_timeout: float,
        for_engine: bool = True,
    ) -> None:
        self.schema = schema
        self.clock = DatabaseClock()
        self.failing = FailingLoops()  # the retry loops that work on this pool
        self.spare = Spare()
        self._size = size
        self._connections = Connections(connector, for_engine)
        self._timeout = min(timeout, longest_timeout)
        self._longest_timeout = longest_timeout
        self._permits = [asyncio.Semaphore(size)]  # a connection takes one of each, the narrowest share's first
        self._needing_clock: set[str] = set()
        self._resets: set[asyncio.Task[None]] = set()

    def share(self, size: int) -> Pool:
        """The same pool, for work that may hold only `size` of its connections at once."""
        share = copy.copy(self)
        share._permits = [asyncio.Semaphore(size), *self._permits]
        return share

    def grow(self) -> None:
        """Lend one more connection at a time. The shares stay as they are."""
        self._permits[-1].release()

    async def run(
        self, operation: Callable[[Session], Awaitable[T]], deadline: float = FOREVER, *, brief: bool = False
    ) -> T:
        """Try until it works, the database refuses it, or `deadline` on the monotonic clock has passed. 0: try once.

        The operation may run more than once, also after a commit whose answer was lost. A `brief` one takes the
        spare connection before it takes the last of the pool.
        """
        timeout, pause, retried, resent = self._timeout, 0.0, False, False
        timeouts = 0
        with Retries(self.failing, "use the database", FIRST_PAUSE, LONGEST_PAUSE) as retries:
            while True:
                session = None
                try:
                    spare = await self.spare.take() if brief and not retried and self._is_nearly_full() else None
                    if spare is None:
                        await self._take_permits(deadline)
                    if deadline:
                        timeout = min(timeout, _time_left(deadline))
                    session = Session(spare or await self._connection(timeout), self.schema, timeout, resent)
                    session.timeouts = timeouts
                    result = await self._try(operation, session, self.spare.release if spare else self.release)
                except DatabaseUnavailable as error:
                    resent = resent or session is not None
                    if session and (session.went_silent or isinstance(error.__cause__, asyncpg.QueryCanceledError)):
                        timeouts += 1
                        timeout = min(timeout * 2, self._longest_timeout)  # the database may only be slow
                    if retried:  # the first retry comes at once and is not counted: an idle connection may have died
                        pause = retries.failed(error)
                    if time.monotonic() + pause >= deadline:
                        if resent:
                            error.add_note(
                                "The last write may have been committed. An idempotency key makes a repeat safe."
                            )
                        raise
                    retried = True
                    await asyncio.sleep(pause)
                else:
                    retries.succeeded()
                    return result

    def _is_nearly_full(self) -> bool:
        return self._connections.in_use >= self._size - 1 or self._permits[0].locked()

    async def _try(self, operation: Callable[[Session], Awaitable[T]], session: Session, release: _Release) -> T:
        session.expected_clock, session.needing_clock = self.clock.expected, self._needing_clock
        try:
            result = await operation(session)
        except BaseException as error:
            if isinstance(error, asyncpg.PostgresError) and error.sqlstate == _CLOCK_UNCHECKED:
                session.remember_to_check_clock()
            explained = _explain(error, session)
            if isinstance(explained, DatabaseUnavailable) and not is_passing(error):
                session.connection.terminate()
                if not _ended_alone(error):
                    self.drop_idle()  # what broke one has probably broken them all
            connection, answered = session.connection, isinstance(error, asyncpg.PostgresError)
            if connection.is_closed() or (answered and not connection.is_in_transaction()):
                release(connection)
            else:
                self._release_after_reset(connection, release)
            if explained is error:
                raise
            raise explained from error
        release(session.connection)
        return result

    async def acquire(self) -> Connection:
        await self._take_permits(FOREVER)
        return await self._connection(self._timeout)

    async def _take_permits(self, deadline: float) -> None:
        for taken, permits in enumerate(self._permits):
            try:
                await _take_permit(permits, deadline)
            except BaseException:
                self._return_permits(taken)
                raise

    def _return_permits(self, count: int | None = None) -> None:
        for permits in self._permits[:count]:
            permits.release()

    async def _connection(self, timeout: float) -> Connection:
        """The caller holds the permits, which are given back if no connection can be had."""
        try:
            return await self._connections.take(timeout)
        except BaseException:
            self._return_permits()
            raise

    def release(self, connection: Connection) -> None:
        self._connections.put(connection)
        self._return_permits()

    def _release_after_reset(self, connection: Connection, release: _Release) -> None:
        """Closing would not do: the backend would go on with its statement for a while, beside its replacement."""

        def ended(task: asyncio.Task[None]) -> None:
            self._resets.discard(task)
            if task.cancelled() or task.exception():
                connection.terminate()
            release(connection)

        self._resets.add(task := spawn(_reset(connection), contextvars.Context()))
        task.add_done_callback(ended)

    def adopt(self, connection: Connection) -> None:
        self._connections.put(connection)

    def drop_idle(self) -> None:
        self._connections.drop_idle()

    def close(self) -> None:
        self._connections.close()
        for task in self._resets:
            task.cancel()


async def _take_permit(permits: asyncio.Semaphore, deadline: float) -> None:
    if not (permits.locked() and 0 < deadline < FOREVER):
        await permits.acquire()
        return
    try:
        async with asyncio.timeout(_time_left(deadline)):
            await permits.acquire()
    except TimeoutError:
        raise DatabaseUnavailable("the database has not answered the calls before this one in time") from None


async def _reset(connection: Connection) -> None:
    """asyncpg has asked the server to cancel any abandoned statement, and waits for that before it sends the next."""
    async with asyncio.timeout(RESET_TIMEOUT):
        await connection.execute("ROLLBACK" if connection.is_in_transaction() else "SELECT")


def _time_left(deadline: float) -> float:
    return max(deadline - time.monotonic(), SHORTEST_TIMEOUT)


def is_passing(error: BaseException) -> bool:
    """Whether the database refused a statement only for the moment, on a connection that still works."""
    if not isinstance(error, asyncpg.PostgresError):
        return False
    state, message = str(error.sqlstate), error.args[0]
    replaced = (state == "XX000" and message.startswith("cache lookup failed")) or (
        state == "42883" and " OID " in message
    )  # an upgrade has just replaced a function that the statement uses
    # 40 is a deadlock, and 57014 is statement_timeout.
    return replaced or state.startswith(("40", "57014", _LOCK_TIMEOUT, _CLOCK_UNCHECKED))


def _ended_alone(error: BaseException) -> bool:
    """Whether the server ended the connection between two statements, as for idling in a transaction.

    The end of any other would have been noticed in the same way, and a new one must compile and plan everything again.
    """
    if isinstance(error, asyncpg.InterfaceError):
        return str(error) == "connection is closed"
    return isinstance(error.__cause__ or error, asyncpg.IdleInTransactionSessionTimeoutError)


def _explain(error: BaseException, session: Session) -> BaseException:
    if isinstance(error, BikeschedError) or not isinstance(error, Exception):
        return error
    if isinstance(error, OSError) or session.connection.is_closed():
        return DatabaseUnavailable(f"the connection to the database was lost: {error_text(error)}")
    if not isinstance(error, asyncpg.PostgresError):
        return error
    # Use only the message, because the details may quote a payload.
    state, message = str(error.sqlstate), error.args[0]
    committed_meanwhile = state == "23505" and session.resent  # a duplicate of the earlier try's row
    replanned = isinstance(error, asyncpg.InvalidCachedStatementError)  # an upgrade has added a result column
    if state == _LOCK_TIMEOUT and session.gives_way:
        return KeyBusy("a key or a row is held by another transaction that is still open")
    if state.startswith(_OUTAGE_STATES) or is_passing(error) or committed_meanwhile or replanned:
        return DatabaseUnavailable(f"the database cannot serve now: {message}")
    if state in ("3F000", "42P01", "42883"):
        return SchemaError(f"bikesched's tables or functions are missing: {message}")
    return DatabaseError(f"the database refused: {message}")
