"""Which database a command works on. All that the commands need of a `Bikesched` beyond its public API is here."""

import importlib
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer

from bikesched import Bikesched, InvalidArgument, Serializer
from bikesched._model.settings import Settings
from bikesched._node.node import Node
from bikesched._store.connector import Connector
from bikesched._store.dsn import parse_dsn
from bikesched._store.session import Connection

Dsn = Annotated[str | None, typer.Option(metavar="DSN", help="The database. Default: BIKESCHED_DSN.")]
Schema = Annotated[str | None, typer.Option(metavar="NAME", help="Where the tables are. Default: the connection's.")]
App = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="Use the database, types and serializer of this Bikesched.")
]


@dataclass
class Target:
    dsn: Dsn = None
    schema: Schema = None
    app: App = None

    def bikesched(
        self, serializer: Serializer | None = None, listen_dsn: str | None = None, **settings: Any
    ) -> Bikesched:
        """Not yet started. The settings that are given override the application's."""
        given = {name: value for name, value in {"schema": self.schema, **settings}.items() if value is not None}
        plain = Bikesched(serializer=serializer, **given)
        bikesched = plain if self.app is None else _load(self.app)
        checked = {name: getattr(plain._settings, name) for name in given}
        bikesched._settings = replace(bikesched._settings, **checked)
        if self.dsn is not None:
            bikesched._source, bikesched._listen_dsn = parse_dsn(self.dsn, "--dsn"), None
        elif bikesched._source is None and not os.environ.get("BIKESCHED_DSN", "").strip():
            raise InvalidArgument("no database: pass --dsn, or set BIKESCHED_DSN")
        if listen_dsn is not None:
            bikesched._listen_dsn = parse_dsn(listen_dsn, "--listen-dsn")
        return bikesched

    def client(self) -> Bikesched:
        """One that runs no jobs and creates no tables."""
        return self.bikesched(work=False, migrate=False)


def settings_of(bikesched: Bikesched) -> Settings:
    return bikesched._settings


def node_of(bikesched: Bikesched) -> Node:
    return bikesched._node()


def payload_type_of(bikesched: Bikesched, name: str) -> object:
    job = bikesched._typed_job(name)
    return Any if job is None else job.payload_type


@asynccontextmanager
async def transaction(bikesched: Bikesched) -> AsyncIterator[Connection]:
    """A connection of its own to the same database. It commits, unless the block raises."""
    connection = await node_of(bikesched).database.connector.open(for_engine=False)
    try:
        await connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        yield connection
        await connection.execute("COMMIT")
    finally:
        connection.terminate()


@asynccontextmanager
async def listener_connection(bikesched: Bikesched) -> AsyncIterator[Connection]:
    """A connection like the one that its node would listen on."""
    direct, timeout = bikesched._listen_dsn, settings_of(bikesched).statement_timeout
    connection = await (Connector(direct, timeout) if direct else node_of(bikesched).database.connector).open()
    try:
        yield connection
    finally:
        connection.terminate()


def _load(path: str) -> Bikesched:
    module_name, _, attribute = path.partition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not attribute.isidentifier() or not module_name or module_name.startswith("."):
        raise InvalidArgument(f"name the application as MODULE:NAME, such as shop.jobs:bikesched, not {path!r}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # from inside the application, where a traceback helps
        raise InvalidArgument(f"there is no module {module_name!r} in {os.getcwd()} or on Python's path") from None
    if not isinstance(found := getattr(module, attribute, None), Bikesched):
        others = [name for name, value in vars(module).items() if isinstance(value, Bikesched)]
        hint = f"; try {module_name}:{others[0]}" if others else ""
        raise InvalidArgument(f"module {module_name!r} has no Bikesched named {attribute!r}{hint}")
    return found
