"""A node's connection pools, opened once the schema has been checked."""

from __future__ import annotations

from dataclasses import dataclass

import asyncpg

from bikesched._base.errors import DatabaseError, DatabaseUnavailable
from bikesched._model.settings import Settings
from bikesched._store.callers import Callers, identify
from bikesched._store.connector import Connector
from bikesched._store.pool import Pool
from bikesched._store.schema import settle_schema
from bikesched._store.session import Connection, Session


@dataclass(slots=True)
class Database:
    """The pools are separate so that neither callers nor handlers can starve the engine."""

    connector: Connector
    schema: str
    channel: str
    callers: Callers
    for_engine: Pool
    for_callers: Pool
    for_transactions: Pool

    @classmethod
    async def open(cls, connector: Connector, settings: Settings, migrate: bool) -> Database:
        connection = await connector.open()
        try:
            schema, channel, installation = await _inspect(connection, connector, settings, migrate)
        except BaseException:
            connection.terminate()
            raise

        def pool(size: int, for_engine: bool = True) -> Pool:
            return Pool(connector, schema, size, settings.node_timeout / 2, settings.statement_timeout, for_engine)

        pools = pool(6), pool(3), pool(settings.transaction_connections, for_engine=False)
        pools[1].clock = pools[0].clock  # a caller's statement may claim jobs, and so come to a rate
        pools[0 if settings.work else 1].adopt(connection)
        callers = Callers(schema, installation, settings.transaction_connections)
        return cls(connector, schema, channel, callers, *pools)

    def drop_idle(self) -> None:
        """Call when one connection was found dead: each of the others would take as long to find out."""
        for pool in (self.for_engine, self.for_callers, self.for_transactions):
            pool.drop_idle()

    def close(self) -> None:
        for pool in (self.for_engine, self.for_callers, self.for_transactions):
            pool.close()


async def _inspect(
    connection: Connection, connector: Connector, settings: Settings, migrate: bool
) -> tuple[str, str, str]:
    session = Session(connection, "", settings.statement_timeout)
    try:
        await settle_schema(session, connector, settings.schema, migrate)
        channel = await session.value("channel")
        return session.schema, channel, await identify(session)
    except DatabaseError:
        raise
    except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError) as error:
        if connection.is_closed():
            raise DatabaseUnavailable(f"the connection to the database was lost: {error}") from error
        raise DatabaseError(f"the database refused: {error}") from error
