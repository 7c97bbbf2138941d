"""What a node is started with: its database, its settings and its resources."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from bikesched._base.arguments import wrong_type
from bikesched._base.errors import InvalidArgument, WrongType
from bikesched._embedded import Embedded
from bikesched._model.settings import Settings
from bikesched._node.node import Resources
from bikesched._store.connector import ConnectFunction, Connector
from bikesched._store.database import Database
from bikesched._store.dsn import Dsn, parse_dsn

Source = Dsn | ConnectFunction | Embedded | None


def source_of(database: object) -> Source:
    if isinstance(database, str):
        return parse_dsn(database)
    if database is None or isinstance(database, Embedded):
        return database
    if callable(database) and not isinstance(database, type):
        return database
    raise WrongType(
        "database must be a DSN, an async function that returns a new asyncpg connection, or Embedded(folder), not "
        f"{type(database).__name__}. bikesched keeps a few connections of its own, so that yours cannot starve it"
    )


def listen_source_of(listen_dsn: object) -> Dsn | ConnectFunction | None:
    if isinstance(listen_dsn, str):
        return parse_dsn(listen_dsn, "listen_dsn")
    if listen_dsn is None or (callable(listen_dsn) and not isinstance(listen_dsn, type)):
        return listen_dsn
    raise wrong_type("listen_dsn", "a DSN or an async function that returns a new asyncpg connection", listen_dsn)


def dsn_from_environment() -> str:
    return os.environ.get("BIKESCHED_DSN", "").strip()


@dataclass(frozen=True, slots=True)
class Config:
    """The checked arguments of a `Bikesched`. The command line and the test harness swap in a changed copy.

    Attributes:
        source: The database. None: the DSN in `BIKESCHED_DSN`, read each time that the database is opened.
    """

    source: Source
    listen_dsn: Dsn | ConnectFunction | None
    settings: Settings
    resources: Resources | None

    @asynccontextmanager
    async def open_database(self, migrate: bool) -> AsyncIterator[Database]:
        """Connect and check the schema. An embedded server runs for as long as the block does."""
        async with AsyncExitStack() as stack:
            source = self.source
            if source is None:
                if not (dsn := dsn_from_environment()):
                    raise InvalidArgument(
                        "no database: pass a DSN as Bikesched(database), or set BIKESCHED_DSN. "
                        "To try it out with no server, pass Embedded(folder)"
                    )
                source = parse_dsn(dsn, "BIKESCHED_DSN")
            elif isinstance(source, Embedded):
                source = parse_dsn(await stack.enter_async_context(source.running()), defaults=False)
            database = await Database.open(Connector(source, self.settings.statement_timeout), self.settings, migrate)
            stack.callback(database.close)
            yield database

    def listen_connector(self, database: Database) -> Connector:
        """The connector for LISTEN: to `listen_dsn` if there is one, and otherwise the database's own."""
        if self.listen_dsn is None:
            return database.connector
        return Connector(self.listen_dsn, self.settings.statement_timeout, "listen_dsn")
