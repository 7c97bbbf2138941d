"""Running bikesched's statements on one connection."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import asyncpg

from bikesched._base.errors import DatabaseUnavailable
from bikesched._store.release import read_sql

T = TypeVar("T")

# What asyncpg raises on a caller's connection, where bikesched does not translate errors.
DRIVER_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError)

if TYPE_CHECKING:
    Connection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def milliseconds(seconds: float) -> int:
    """A duration in the unit and range of PostgreSQL's timeout settings."""
    return min(math.ceil(seconds * 1000), 2**31 - 1)


def qualified(schema: str, sql: str) -> str:
    """Put the schema before each of our tables and functions, so that search_path does not matter."""
    return re.sub(r"(?<![\w'])(?=bikesched_)", lambda _: quoted(schema) + ".", sql)


@cache
def _query(schema: str, name: str) -> str:
    return qualified(schema, read_sql(f"queries/{name}.sql"))


@cache
def _call(schema: str, function: str, arguments: int) -> str:
    return f"SELECT * FROM {quoted(schema)}.bikesched_{function}({', '.join(f'${n + 1}' for n in range(arguments))})"


@cache
def _after_clock_check(schema: str, sql: str, arguments: int, own_arguments: int) -> str:
    """The outer join makes the check come first."""
    placeholders = ", ".join(f"${arguments + n + 1}" for n in range(own_arguments))
    check = f"{quoted(schema)}.bikesched_check_clock({placeholders})"
    return f"SELECT answer.* FROM {check} LEFT JOIN ({sql}) answer ON true"


class Session:
    """A connection, for one try at an operation.

    Attributes:
        timeout: Seconds to wait for each answer. None on a caller's connection.
        resent: An earlier try got no answer, and may have committed.
        timeouts: How many earlier tries took too long.
        went_silent: The timeout has passed, and the connection was closed for it.
        gives_way: The operation sets a short lock timeout of its own, and its caller handles `KeyBusy`.
        expected_clock: What the database's clock should read, on a connection of a pool.
        needing_clock: The statements that the database has refused without a check of its clock.
    """

    __slots__ = (
        "_checks_clock",
        "_statement",
        "connection",
        "expected_clock",
        "gives_way",
        "needing_clock",
        "resent",
        "schema",
        "timeout",
        "timeouts",
        "went_silent",
    )  # fmt: skip

    def __init__(self, connection: Connection, schema: str, timeout: float | None = None, resent: bool = False) -> None:
        self.connection = connection
        self.schema = schema
        self.timeout = timeout
        self.resent = resent
        self.timeouts = 0
        self.went_silent = False
        self.gives_way = False
        self.expected_clock: Callable[[], tuple[object, ...]] | None = None
        self.needing_clock: set[str] | None = None
        self._checks_clock = False
        self._statement = ""

    @property
    def shared(self) -> bool:
        """Whether the transaction is the engine's, and so serves many callers and is short."""
        return self.timeout is not None

    def batch_size(self, usual: int) -> int:
        """How many rows to take on in this try: an eighth as many after each try that took too long."""
        return max(usual >> 3 * self.timeouts, 1)

    def giving_way(self) -> Session:
        """Use this to call a function that sets its own lock timeout. The pool retries any other lock timeout."""
        self.gives_way = True
        return self

    def checking_clock(self) -> Session:
        """Use this for a statement that reads steady time, which the node's monotonic clock then vouches for.

        It only saves a try. A statement that comes to a rate without it is refused, and is sent with it from then on.
        """
        self._checks_clock = True
        return self

    def remember_to_check_clock(self) -> None:
        if self.needing_clock is not None:
            self.needing_clock.add(self._statement)

    def call(self, function: str, *arguments: object) -> Awaitable[list[asyncpg.Record]]:
        """The rows of the SQL function `bikesched_<function>`."""
        return self._rows(_call(self.schema, function, len(arguments)), arguments)

    async def value(self, function: str, *arguments: object) -> Any:
        """The result of a SQL function that returns one value."""
        [row] = await self.call(function, *arguments)
        return row[f"bikesched_{function}"]

    def fetch(self, query: str, *arguments: object) -> Awaitable[list[asyncpg.Record]]:
        """The rows of `sql/queries/<query>.sql`."""
        return self._rows(_query(self.schema, query), arguments)

    def _rows(self, sql: str, arguments: tuple[object, ...]) -> Awaitable[list[asyncpg.Record]]:
        self._statement = sql
        if (self._checks_clock or sql in (self.needing_clock or ())) and self.expected_clock is not None:
            expected = self.expected_clock()
            sql, arguments = _after_clock_check(self.schema, sql, len(arguments), len(expected)), arguments + expected
        return self.guard(self.connection.fetch(sql, *arguments))

    @asynccontextmanager
    async def atomic(self) -> AsyncIterator[None]:
        """Make several statements one transaction, unless the connection is in one already."""
        if self.connection.is_in_transaction():
            yield
        elif self.timeout is None:
            async with self.connection.transaction():
                yield
        else:  # on an error the pool closes the connection, which rolls back
            # A process that freezes now must not keep its locks. The name is for bikesched_end_stalled_transactions.
            begin = (
                f"BEGIN; SET LOCAL application_name = 'bikesched timeout {self.timeout:.3f}';"
                f"SET LOCAL idle_in_transaction_session_timeout = {milliseconds(self.timeout)}"
            )
            await self.guard(self.connection.execute(begin))
            yield
            await self.guard(self.connection.execute("COMMIT"))

    async def guard(self, statement: Awaitable[T]) -> T:
        """Await the statement, and close the connection if the timeout passes.

        asyncpg's own timeout asks the server to cancel, which hangs when the connection has gone silent.
        """
        if self.timeout is None:
            return await statement
        watchdog = asyncio.get_running_loop().call_later(self.timeout, self._give_up)
        try:
            return await statement
        except Exception:
            if self.went_silent:
                raise DatabaseUnavailable(f"the database gave no answer within {self.timeout:g} s") from None
            raise
        finally:
            watchdog.cancel()

    def _give_up(self) -> None:
        self.went_silent = True
        self.connection.terminate()
