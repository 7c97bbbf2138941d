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

MOST_CONNECTIONS = 5  # of a node, beside those of its transaction steps


@dataclass(slots=True)
class Database:
    """All but transaction steps use one pool. Work that may be slow or plentiful gets only a share of it.

    Attributes:
        for_engine: The whole pool.
        for_callers: All of it but one connection.
        for_reports: All of the callers' share but one, for admin's queries, which may read any number of rows.
        for_large_values: One connection.
        for_transactions: A pool of its own, since a step's function may take any time.
    """

    connector: Connector
    schema: str
    channel: str
    callers: Callers
    for_engine: Pool
    for_callers: Pool
    for_reports: Pool
    for_large_values: Pool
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

        size = MOST_CONNECTIONS - (2 if settings.work else 1)  # the listener and the heartbeat have their own
        for_engine = pool(size)
        for_engine.adopt(connection)
        for_callers = for_engine.share(size - 1)
        return cls(
            connector,
            schema,
            channel,
            Callers(schema, installation, settings.transaction_connections),
            for_engine,
            for_callers,
            for_reports=for_callers.share(size - 2),
            for_large_values=for_engine.share(1),
            for_transactions=pool(settings.transaction_connections, for_engine=False),
        )

    def drop_idle(self) -> None:
        """Call when one connection was found dead: each of the others would take as long to find out."""
        for pool in (self.for_engine, self.for_transactions):
            pool.drop_idle()

    def close(self) -> None:
        for pool in (self.for_engine, self.for_transactions):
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
