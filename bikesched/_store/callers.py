"""Connections that belong to the caller, whose transaction a new job or event joins.

A library's module is imported here only if the application has imported the library.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, cast

import asyncpg

from bikesched._base.arguments import wrong_type
from bikesched._base.errors import InvalidArgument, WrongType
from bikesched._store.adapter import Adapter
from bikesched._store.pooler import UncachedSession, through_pooler
from bikesched._store.session import Connection, Session
from bikesched._store.transaction_thread import BlockingTransaction, TransactionThread


class SQLAlchemyAsync(Protocol):
    """An `AsyncSession`, `async_scoped_session` or `AsyncConnection`, recognised by a method that only those have."""

    @property
    def stream_scalars(self) -> Callable[..., object]: ...


class PsycopgAsync(Protocol):
    """psycopg's `AsyncConnection`."""

    def pipeline(self) -> AbstractAsyncContextManager[object]: ...


if TYPE_CHECKING:
    CallersConnection: TypeAlias = (
        Connection | asyncpg.pool.PoolConnectionProxy[asyncpg.Record] | SQLAlchemyAsync | PsycopgAsync
    )
else:
    CallersConnection = Connection | SQLAlchemyAsync | PsycopgAsync

MAX_VERIFIED = 1000
_USING = "a SQLAlchemy sessionmaker or async_sessionmaker, or the alias of a Django database"


class Callers:
    """Makes sessions on callers' connections, after checking once that each reaches the node's own tables."""

    def __init__(self, schema: str, installation: str, blocking_transactions: int) -> None:
        self._schema = schema
        self._installation = installation
        self._blocking_transactions = asyncio.Semaphore(blocking_transactions)
        # By their settings object, which stays the same when a pool lends a connection under a new proxy.
        self._verified: dict[object, type[Session]] = {}

    async def session(self, connection: object) -> Session:
        driver = await _driver_of(connection)
        return await self._checked(driver, "connection", of_sqlalchemy=driver is not connection)

    async def _checked(self, driver: Connection | Adapter, argument: str, *, of_sqlalchemy: bool) -> Session:
        connection = cast("Connection", driver)  # an adapter has the methods that a caller's session uses
        if (kind := self._verified.get(settings := driver.get_settings())) is None:
            uncached = of_sqlalchemy and not isinstance(driver, Adapter) and await through_pooler(driver)
            kind = UncachedSession if uncached else Session
            if await identify(kind(connection, self._schema)) != self._installation:
                raise InvalidArgument(f"{argument} leads to another database than the one that bikesched uses")
            if len(self._verified) >= MAX_VERIFIED:
                self._verified.pop(next(iter(self._verified.copy())), None)  # other threads may be here too
            self._verified[settings] = kind
        return kind(connection, self._schema)

    @asynccontextmanager
    async def transaction(self, using: object) -> AsyncIterator[tuple[object, Session]]:
        """Gives the user's session and ours on the same transaction. It commits, unless the block raises."""
        given: Any = using if isinstance(using, str) else _new_session(using)
        if (blocking := _blocking_transaction(given)) is not None:
            async with self._blocking_transactions, TransactionThread.inside(blocking) as (theirs, thread):
                yield theirs, await self._checked(thread, "using", of_sqlalchemy=False)
        elif _is_a(given, "sqlalchemy.ext.asyncio", "AsyncSession"):
            from bikesched._store import alchemy_async

            async with alchemy_async.transaction(given) as driver:
                yield given, await self._checked(driver, "using", of_sqlalchemy=True)
        else:
            raise wrong_type("using", _USING, using)


def blocking_adapter(connection: Any) -> Adapter:
    """What the blocking face passes on as `connection`."""
    adapter: object = None
    if "django.db" in sys.modules:
        from bikesched._store import django_connections

        adapter = django_connections.adapter_of(connection)
    if adapter is None and _is_a(connection, "psycopg", "Connection"):
        from bikesched._store.psycopg_adapter import BlockingAdapter

        adapter = BlockingAdapter(connection)
    if adapter is None and "sqlalchemy" in sys.modules:
        from bikesched._store import alchemy

        adapter = alchemy.driver_of(connection)
    if isinstance(adapter, Adapter) and adapter.blocks:
        return adapter
    raise _refusal(
        connection,
        "a psycopg Connection, a SQLAlchemy Session or Connection, or Django's connection",
        "With an async one, leave out .sync and await the call",
    )


async def _driver_of(connection: Any) -> Connection | Adapter:
    if isinstance(connection, asyncpg.Connection | Adapter):
        return connection
    if _is_a(connection, "psycopg", "AsyncConnection"):
        from bikesched._store.psycopg_adapter import AsyncAdapter

        return AsyncAdapter(connection)
    if "sqlalchemy.ext.asyncio" in sys.modules:
        from bikesched._store import alchemy_async

        if (driver := await alchemy_async.driver_of(connection)) is not None:
            return driver
    raise _refusal(
        connection,
        "an asyncpg connection, a psycopg AsyncConnection, or a SQLAlchemy AsyncSession or AsyncConnection",
        "With a blocking one, call bikesched.sync",
    )


def _refusal(connection: object, expected: str, other_face: str) -> WrongType:
    kind = type(connection)
    return WrongType(
        f"connection must be {expected}, not {kind.__module__.partition('.')[0]}'s {kind.__name__}. {other_face}. "
        "From a pool or an engine, take a connection first. "
        "On another driver's, call the SQL functions bikesched_schedule and bikesched_publish"
    )


def _new_session(using: object) -> Any:
    factory = getattr(using, "session_factory", using)  # a scoped session would be shared with other code
    return factory() if callable(factory) else None


def _blocking_transaction(given: Any) -> BlockingTransaction | None:
    if isinstance(given, str) and "django.db" in sys.modules:
        from bikesched._store import django_connections

        return django_connections.transaction(given)
    if _is_a(given, "sqlalchemy.orm", "Session"):
        from bikesched._store import alchemy

        return alchemy.transaction(given)
    return None


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


async def identify(session: Session) -> str:
    """The id of the installation of bikesched that the connection reaches, if it reaches one."""
    [row] = await session.fetch("identify", session.schema)
    installation: str = row["installation"]
    return installation
