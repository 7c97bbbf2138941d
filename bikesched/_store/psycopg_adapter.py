"""psycopg's connections, with the few methods of asyncpg's that a caller's session uses. Imported on first use."""

from __future__ import annotations

import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Loader, Transformer
from psycopg.pq import Format, TransactionStatus

from bikesched._base.errors import InvalidArgument
from bikesched._store.adapter import Adapter, Row

Driver = TypeVar("Driver", psycopg.Connection[Any], psycopg.AsyncConnection[Any])


class _Text(Loader):
    format = Format.BINARY

    def load(self, data: Buffer) -> str:
        return str(data, "utf-8")


class _JsonbText(_Text):
    def load(self, data: Buffer) -> str:
        return str(data[1:], "utf-8")  # the first byte is the format's version


class _Uuid(Loader):
    format = Format.BINARY

    def load(self, data: Buffer) -> UUID:
        return UUID(bytes=bytes(data))


# Results come as asyncpg gives them, whatever loaders the application has registered on its connection.
_LOADERS = AdaptersMap(psycopg.adapters)
_LOADERS.register_loader("text", _Text)
_LOADERS.register_loader("json", _Text)
_LOADERS.register_loader("jsonb", _JsonbText)
_LOADERS.register_loader("uuid", _Uuid)


class _Loading(NamedTuple):
    """The context in which psycopg loads a result."""

    adapters: AdaptersMap
    connection: Any


class _PsycopgAdapter(Adapter, Generic[Driver]):
    def __init__(self, driver: Driver) -> None:
        if driver.closed:
            raise InvalidArgument("connection is closed")
        if (encoding := driver.pgconn.parameter_status(b"client_encoding")) not in (b"UTF8", b"SQL_ASCII"):
            raise InvalidArgument(
                f"connection has the client_encoding {(encoding or b'').decode()}, which cannot hold every payload. "
                "Connect with client_encoding=UTF8"
            )
        self.driver: Driver = driver

    def get_settings(self) -> object:
        to = self.driver.pgconn
        return to.host, to.port, to.db, to.user, to.options

    def is_in_transaction(self) -> bool:
        return self.driver.pgconn.transaction_status not in (TransactionStatus.IDLE, TransactionStatus.UNKNOWN)

    def is_busy(self) -> bool:
        return self.driver.pgconn.transaction_status == TransactionStatus.ACTIVE

    def terminate(self) -> None:
        # Closing would free what another thread may be using. This only makes its reads and writes fail.
        with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(self.driver.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


class AsyncAdapter(_PsycopgAdapter[psycopg.AsyncConnection[Any]]):
    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        async with psycopg.AsyncRawCursor(self.driver) as cursor:
            await cursor.execute(**_statement(sql, arguments))
            if cursor.pgresult is None:  # in a pipeline, fetching is what waits for the result
                await cursor.fetchall()
            return _rows(cursor)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        # Without autocommit, the first statement begins a transaction that is the caller's to end.
        async with self.driver.transaction() if self.driver.autocommit else nullcontext():
            yield


class BlockingAdapter(_PsycopgAdapter[psycopg.Connection[Any]]):
    """Its coroutines block and never suspend, so they need no event loop.

    `guard` gives the context of each statement, in which a framework checks its transaction and translates errors.
    """

    blocks = True

    def __init__(
        self, driver: psycopg.Connection[Any], guard: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        super().__init__(driver)
        self._guard = guard

    def rows(self, sql: str, arguments: Sequence[object]) -> list[Row]:
        with self._guard(), psycopg.RawCursor(self.driver) as cursor:
            cursor.execute(**_statement(sql, arguments))
            if cursor.pgresult is None:  # in a pipeline, fetching is what waits for the result
                cursor.fetchall()
            return _rows(cursor)

    async def fetch(self, sql: str, *arguments: object) -> list[Row]:
        return self.rows(sql, arguments)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        with self.driver.transaction() if self.driver.autocommit else nullcontext():
            yield

    def interrupt(self) -> None:
        """From another thread: stop the statement that is running, and let no other run."""
        with suppress(psycopg.Error):
            if self.is_busy():
                self.driver.cancel_safe(timeout=5)
        self.terminate()


def _rows(cursor: psycopg.Cursor[Any] | psycopg.AsyncCursor[Any]) -> list[Row]:
    """Load the result's rows. This is cheaper than registering our loaders on each cursor."""
    result, loader = cursor.pgresult, Transformer(_Loading(_LOADERS, cursor.connection))
    assert result is not None
    names = [(result.fname(column) or b"").decode() for column in range(result.nfields)]
    loader.set_pgresult(result)
    return loader.load_rows(0, result.ntuples, lambda values: dict(zip(names, values, strict=True)))


def _statement(sql: str, arguments: Sequence[object]) -> dict[str, Any]:
    """Nothing is prepared, so it works through any pooler. Binary results depend on no setting, such as DateStyle."""
    parameters = [None if argument is None else _as_text(argument) for argument in arguments]
    return {"query": sql, "params": parameters, "prepare": False, "binary": True}


def _as_text(value: object) -> str:
    """Text has no type of its own, so the server takes each argument's from the function, as it does for asyncpg."""
    if isinstance(value, str):
        return value
    if isinstance(value, (list, tuple)):
        return "{" + ",".join(map(_as_element, value)) + "}"
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f} seconds"
    return str(value)


def _as_element(value: object) -> str:
    return "NULL" if value is None else '"' + _as_text(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
