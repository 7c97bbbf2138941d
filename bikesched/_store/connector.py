"""Opening connections, directly or through a pooler."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg

from bikesched._base.errors import WrongType
from bikesched._store.connect_errors import explain_connect
from bikesched._store.dsn import CONNECT_TIMEOUT, Dsn
from bikesched._store.session import Connection, milliseconds

ConnectFunction = Callable[[], Awaitable[Connection]]

# A statement that we have given up on must not go on waiting for a lock. Some platforms refuse the setting.
_END_WITH_CLIENT = (
    "DO $$ BEGIN SET client_connection_check_interval = 1000; "
    "EXCEPTION WHEN invalid_parameter_value OR undefined_object THEN END $$"
)


class Connector:
    def __init__(self, source: Dsn | ConnectFunction, statement_timeout: float) -> None:
        self._source = source
        self._statement_timeout = statement_timeout
        self.pooled = False
        self.calls_user = not isinstance(source, Dsn)

    def __str__(self) -> str:
        return str(self._source) if isinstance(self._source, Dsn) else "the database"

    async def open(self, timeout: float | None = None, *, for_engine: bool = True) -> Connection:
        """A connection for the engine has the engine's settings; one for users' code keeps the database's."""
        connection = await self._connect(timeout)
        try:
            pooled = await explain_connect(
                lambda: self._prepare(connection, for_engine), str(self), timeout=timeout or CONNECT_TIMEOUT
            )
        except BaseException:
            connection.terminate()
            raise
        if pooled and not self.pooled:
            self.pooled = True
            if isinstance(self._source, Dsn):
                connection.terminate()
                return await self.open(timeout, for_engine=for_engine)
        return connection

    async def _connect(self, timeout: float | None) -> Connection:
        if not isinstance(self._source, Dsn):
            return await explain_connect(self._call_users_function, str(self), timeout=timeout or CONNECT_TIMEOUT)
        overrides: dict[str, Any] = {"max_cached_statement_lifetime": 0}
        if self.pooled:  # a pooler may send each transaction to another backend, which lacks our prepared statements
            overrides["statement_cache_size"] = 0
        if "application_name" not in self._source.hosts()[0]:
            overrides["server_settings"] = {"application_name": "bikesched"}
        return await self._source.connect(timeout=timeout, **overrides)

    async def _call_users_function(self) -> Connection:
        assert not isinstance(self._source, Dsn)
        opening = self._source()
        connection = await opening if inspect.isawaitable(opening) else opening
        if not issubclass(type(connection), asyncpg.Connection):  # isinstance would pass a pool's proxy
            raise WrongType(f"database must return a new asyncpg connection, not {type(connection).__name__}")
        return connection

    async def _prepare(self, connection: Connection, for_engine: bool) -> bool:
        """Returns whether there is a pooler, which shows by making up a process id of its own."""
        if await connection.execute(f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}") == "SELECT 0":
            return True  # its backends serve others too, so their settings stay as they are
        if for_engine:
            limit = milliseconds(self._statement_timeout)
            await connection.execute(
                f"SET statement_timeout = {limit}; SET tcp_user_timeout = {limit}; SET lock_timeout = 0;"
                f"SET default_transaction_isolation = 'read committed'; SET plan_cache_mode = force_generic_plan;"
                f"{_END_WITH_CLIENT}"
            )
        return False
