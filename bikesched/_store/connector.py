"""Opening connections, directly or through a pooler."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import asyncpg

from bikesched._base.errors import DatabaseError, WrongType
from bikesched._store.array_types import register_array_types
from bikesched._store.connect_errors import explain_connect
from bikesched._store.dsn import CONNECT_TIMEOUT, Dsn
from bikesched._store.pooler import in_session_mode, through_pooler
from bikesched._store.scripts import literal
from bikesched._store.session import Connection, milliseconds

ConnectFunction = Callable[[], Awaitable[Connection]]

_FINDS_TABLES = "SELECT WHERE to_regclass('bikesched_migrations') IS NOT NULL"


class Connector:
    """Opens connections from a DSN or a user's function.

    Attributes:
        pooled: Whether a pooler may send each transaction to another backend. One in session mode counts as direct.
    """

    def __init__(self, source: Dsn | ConnectFunction, statement_timeout: float, argument: str = "database") -> None:
        self.pooled = False
        self.calls_user = not isinstance(source, Dsn)
        self._source = source
        self._statement_timeout = statement_timeout
        self._argument = argument
        self._knows_pooler = False
        self._search_path: str | None = None  # the DSN's, once a pooler has refused or dropped it

    def __str__(self) -> str:
        return str(self._source) if isinstance(self._source, Dsn) else f"the {self._argument}"

    @property
    def transaction_setup(self) -> str:
        """SQL to run first in a transaction that depends on the DSN's search_path. Usually empty."""
        return _set_search_path(self._search_path, local=True) if self.pooled and self._search_path else ""

    async def open(self, timeout: float | None = None, *, for_engine: bool = True) -> Connection:
        """A connection for the engine has the engine's settings; one for users' code keeps the database's."""
        connection = await self._connect(timeout)
        try:
            usable = await explain_connect(
                lambda: self._prepare(connection, for_engine, timeout), str(self), timeout=timeout or CONNECT_TIMEOUT
            )
        except BaseException:
            connection.terminate()
            raise
        if usable:
            return connection
        connection.terminate()
        return await self.open(timeout, for_engine=for_engine)

    async def _connect(self, timeout: float | None) -> Connection:
        if not isinstance(self._source, Dsn):
            return await explain_connect(self._call_users_function, str(self), timeout=timeout or CONNECT_TIMEOUT)
        overrides: dict[str, Any] = {"max_cached_statement_lifetime": 0}
        if self.pooled:  # the next backend would lack our prepared statements
            overrides["statement_cache_size"] = 0
        if not self._from_dsn("application_name"):
            overrides["server_settings"] = {"application_name": "bikesched"}
        if not self._search_path:
            try:
                return await self._source.connect(timeout=timeout, **overrides)
            except DatabaseError as error:
                if "unsupported startup parameter: search_path" not in str(error):  # PgBouncer's words
                    raise
                self._search_path = self._from_dsn("search_path")
        return await self._source.connect(timeout=timeout, without=("search_path",), **overrides)

    def _from_dsn(self, keyword: str) -> str | None:
        return self._source.hosts()[0].get(keyword) if isinstance(self._source, Dsn) else None

    async def _call_users_function(self) -> Connection:
        assert not isinstance(self._source, Dsn)
        opening = self._source()
        connection = await opening if inspect.isawaitable(opening) else opening
        if not issubclass(type(connection), asyncpg.Connection):  # isinstance would pass a pool's proxy
            raise WrongType(f"{self._argument} must return a new asyncpg connection, not {type(connection).__name__}")
        return connection

    async def _prepare(self, connection: Connection, for_engine: bool, timeout: float | None) -> bool:
        """Returns False if the connection was opened before we knew that it needs other options."""
        register_array_types(connection)
        if not self._knows_pooler and await through_pooler(connection):
            await self._examine_pooler(connection, timeout)
            if self.pooled:
                return False
        if self.pooled and await through_pooler(connection):
            return True  # its backends serve others too, so their settings stay as they are
        if self._search_path:
            await connection.execute(_set_search_path(self._search_path, local=False))
        if for_engine:
            limit = milliseconds(self._statement_timeout)
            await connection.execute(
                f"SET statement_timeout = {limit}; SET tcp_user_timeout = {limit}; SET lock_timeout = 0;"
                "SET default_transaction_isolation = 'read committed'; SET plan_cache_mode = force_generic_plan"
            )
            # A statement that we have given up on must not go on waiting for a lock. Some platforms refuse the setting.
            with suppress(asyncpg.InvalidParameterValueError, asyncpg.UndefinedObjectError):
                await connection.execute("SET client_connection_check_interval = 1000")
        return True

    async def _examine_pooler(self, connection: Connection, timeout: float | None) -> None:
        if not self._search_path and (wanted := self._from_dsn("search_path")):
            # A pooler can be set to drop the parameter silently. Tables that were installed that way stay in use.
            in_wanted = await connection.execute(_set_search_path(wanted, local=True) + _FINDS_TABLES) == "SELECT 1"
            if in_wanted or await connection.execute(_FINDS_TABLES) == "SELECT 0":
                self._search_path = wanted
        second = await self._connect(timeout)
        try:
            self.pooled = not await in_session_mode(connection, second)
        finally:
            second.terminate()
        self._knows_pooler = True


def _set_search_path(path: str, *, local: bool) -> str:
    return f"SELECT set_config('search_path', {literal(path)}, {local});"
