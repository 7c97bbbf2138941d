"""Connections that belong to the caller, whose transaction a new job or event joins."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Protocol, TypeAlias

import asyncpg

from bikesched._base.arguments import wrong_type
from bikesched._base.errors import InvalidArgument, WrongType
from bikesched._store.pooler import UncachedSession, through_pooler
from bikesched._store.session import Connection, Session


class SQLAlchemyAsync(Protocol):
    """An `AsyncSession`, `async_scoped_session` or `AsyncConnection`, recognised by a method that only those have."""

    @property
    def stream_scalars(self) -> Callable[..., object]: ...


if TYPE_CHECKING:
    CallersConnection: TypeAlias = Connection | asyncpg.pool.PoolConnectionProxy[asyncpg.Record] | SQLAlchemyAsync
else:
    CallersConnection = Connection | SQLAlchemyAsync

MAX_VERIFIED = 1000


class Callers:
    """Makes sessions on callers' connections, after checking once that each reaches the node's own tables."""

    def __init__(self, schema: str, installation: str) -> None:
        self._schema = schema
        self._installation = installation
        # By their settings object, which stays the same when a pool lends a connection under a new proxy.
        self._verified: dict[object, type[Session]] = {}

    async def session(self, connection: object) -> Session:
        driver = await _driver_of(connection)
        return await self._checked(driver, "connection", of_sqlalchemy=driver is not connection)

    async def _checked(self, driver: Connection, argument: str, *, of_sqlalchemy: bool) -> Session:
        if (kind := self._verified.get(settings := driver.get_settings())) is None:
            kind = UncachedSession if of_sqlalchemy and await through_pooler(driver) else Session
            if await identify(kind(driver, self._schema)) != self._installation:
                raise InvalidArgument(f"{argument} leads to another database than the one that bikesched uses")
            if len(self._verified) >= MAX_VERIFIED:
                del self._verified[next(iter(self._verified))]
            self._verified[settings] = kind
        return kind(driver, self._schema)

    @asynccontextmanager
    async def transaction(self, using: object) -> AsyncIterator[tuple[object, Session]]:
        """Gives the user's session and ours on the same transaction. It commits, unless the block raises."""
        if not _sqlalchemy_in_use():
            raise wrong_type("using", "a SQLAlchemy async_sessionmaker", using)
        from bikesched._store import alchemy

        async with alchemy.transaction(using) as (theirs, driver):
            yield theirs, await self._checked(driver, "using", of_sqlalchemy=True)


async def _driver_of(connection: object) -> Connection:
    if isinstance(connection, asyncpg.Connection):
        return connection
    if _sqlalchemy_in_use():
        from bikesched._store import alchemy

        if (driver := await alchemy.driver_of(connection)) is not None:
            return driver
    kind = type(connection)
    raise WrongType(
        "connection must be an asyncpg connection, or a SQLAlchemy AsyncSession or AsyncConnection, not "
        f"{kind.__module__.partition('.')[0]}'s {kind.__name__}. From a pool or an engine, take a connection first. "
        "On a blocking connection or another driver's, call the SQL functions bikesched_schedule and bikesched_publish"
    )


def _sqlalchemy_in_use() -> bool:
    return "sqlalchemy.ext.asyncio" in sys.modules


async def identify(session: Session) -> str:
    """The id of the installation of bikesched that the connection reaches, if it reaches one."""
    [row] = await session.fetch("identify", session.schema)
    installation: str = row["installation"]
    return installation
