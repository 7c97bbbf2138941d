"""The internal API: what the command line, the web UI, the test harness and `contrib` need beyond the public one.

They import values and checks straight from `_model`, `_codec` and `_base`. Whatever they need of a `Bikesched`'s
private state is here. None of it is promised to users.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from bikesched._app.admin.admin import ACTS_ON
from bikesched._app.admin.records import without_notes
from bikesched._app.bikesched import Bikesched, payload_type_of
from bikesched._base.errors import InvalidArgument
from bikesched._model.info import EXACT_UP_TO
from bikesched._model.settings import Settings, schema_of
from bikesched._node.node import Node
from bikesched._store.admin import Action
from bikesched._store.connector import Connector
from bikesched._store.dsn import parse_dsn
from bikesched._store.dsn_syntax import without_passwords
from bikesched._store.release import release
from bikesched._store.scripts import install_script, upgrade_statement
from bikesched._store.session import Connection

__all__ = [
    "ACTS_ON",
    "EXACT_UP_TO",
    "Action",
    "Connection",
    "listener_connection",
    "node_of",
    "override",
    "payload_type_of",
    "schema_script",
    "schema_version",
    "settings_of",
    "transaction",
    "without_notes",
    "without_passwords",
]


def override(bikesched: Bikesched, dsn: str | None, listen_dsn: str | None, settings: Mapping[str, Any]) -> None:
    """Put a command's options in the place of what the application chose."""
    checked = Bikesched(**settings)._settings
    bikesched._settings = replace(bikesched._settings, **{name: getattr(checked, name) for name in settings})
    if dsn is not None:
        bikesched._source, bikesched._listen_dsn = parse_dsn(dsn, "--dsn"), None
    elif bikesched._source is None and not os.environ.get("BIKESCHED_DSN", "").strip():
        raise InvalidArgument("no database: pass --dsn, or set BIKESCHED_DSN")
    if listen_dsn is not None:
        bikesched._listen_dsn = parse_dsn(listen_dsn, "--listen-dsn")


def settings_of(bikesched: Bikesched) -> Settings:
    return bikesched._settings


def node_of(bikesched: Bikesched) -> Node:
    return bikesched._node()


def schema_version() -> int:
    return release().version


def schema_script(schema: str | None, upgrade: bool) -> str:
    schema = None if schema is None else schema_of(schema)
    return f"{upgrade_statement(schema)};" if upgrade else f"BEGIN;\n{install_script(schema)}COMMIT;"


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
