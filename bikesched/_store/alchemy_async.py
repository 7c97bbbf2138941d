"""SQLAlchemy's async sessions and connections, by way of the blocking ones in them. Imported on first use."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session

from bikesched._base.errors import InvalidArgument
from bikesched._store import alchemy
from bikesched._store.adapter import Adapter
from bikesched._store.session import Connection


async def driver_of(given: object) -> Connection | Adapter | None:
    """The driver's connection, inside the caller's transaction. None if this is no async session or connection."""
    if isinstance(given, async_scoped_session):
        given = given()
    if isinstance(given, AsyncConnection) and (given.sync_connection is None or given.closed):
        raise InvalidArgument("connection is not open: use it inside `async with engine.begin() as connection`")
    if isinstance(given, AsyncSession | AsyncConnection):
        return await given.run_sync(alchemy.driver_of)
    return None


@asynccontextmanager
async def transaction(session: AsyncSession) -> AsyncIterator[Connection | Adapter]:
    """Puts the new session inside a transaction that only this block can end."""
    if not isinstance(engine := getattr(session, "bind", None), AsyncEngine):
        raise InvalidArgument(alchemy.ONE_ENGINE)
    alchemy.check_driver(engine.dialect, "using")
    async with engine.connect() as connection, session:
        session.bind = connection
        yield await connection.run_sync(alchemy.join, session.sync_session)
        await session.commit()
        await connection.commit()
