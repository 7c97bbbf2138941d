"""Connections that belong to the caller, whose transaction a new job or event joins."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, TypeAlias

import asyncpg

from bikesched._model.arguments import wrong_type
from bikesched._model.errors import InvalidArgument
from bikesched._store.session import Connection, Session

if TYPE_CHECKING:
    CallersConnection: TypeAlias = Connection | asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
else:
    CallersConnection = Connection

REMEMBERED = 1000


class Callers:
    """Lets a caller's connection in, once it is known to reach the same tables as the node."""

    def __init__(self, schema: str, installation: str) -> None:
        self._schema = schema
        self._installation = installation
        # By their settings object, which stays the same when a pool lends a connection under a new proxy.
        self._verified: dict[object, None] = {}

    async def session(self, connection: object, argument: str = "connection") -> Session:
        if not isinstance(connection, asyncpg.Connection):
            raise wrong_type(argument, "an asyncpg connection (acquire one, if you have a pool)", connection)
        session = Session(connection, self._schema)
        if (settings := connection.get_settings()) not in self._verified:
            if await identify(session) != self._installation:
                raise InvalidArgument(f"{argument} leads to another database than the one that bikesched uses")
            if len(self._verified) >= REMEMBERED:
                del self._verified[next(iter(self._verified))]
            self._verified[settings] = None
        return session

    def transaction(self, using: object) -> AbstractAsyncContextManager[tuple[object, Session]]:
        """Gives the user's session and ours on the same transaction. It commits, unless the block raises."""
        raise wrong_type("using", "a SQLAlchemy async_sessionmaker", using)


async def identify(session: Session) -> str:
    installation: str = (await session.fetch("identify", session.schema))[0][0]
    return installation
