"""Stopping a database's clock, setting it, and asking what is due. The queries are in `sql/`."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from importlib.resources import files
from typing import Any, Self

import asyncpg

from bikesched import Bikesched
from bikesched.testing._seam import Connection, Nodes, parse_dsn, quoted, schema_of


@cache
def _sql(name: str) -> str:
    return (files(__package__) / "sql" / f"{name}.sql").read_text("utf-8")


@dataclass(frozen=True, slots=True)
class Outlook:
    now: datetime
    settled: bool
    next_deadline: datetime | None


class Clock:
    """The database's clock, standing still."""

    def __init__(self, dsn: str, settings: dict[str, str], connection: Connection) -> None:
        self._dsn = dsn
        self._settings = settings
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()

    @classmethod
    async def stop(cls, bikesched: Bikesched, dsn: str) -> Self:
        """Create the tables of a diverted instance if they are missing, and stop their clock."""
        # One snapshot for a whole outlook, or a job could slip through it between two of its parts.
        settings = {"default_transaction_isolation": "repeatable read", "jit": "off"}
        if (schema := schema_of(bikesched)) is not None:
            settings["search_path"] = quoted(schema)
        connection = await parse_dsn(dsn).connect(server_settings=settings)
        try:
            if not await connection.fetchval(_sql("has_tables")):
                await bikesched.migrate()
            await connection.execute(_sql("stop_clock"))
        except BaseException:
            connection.terminate()
            raise
        return cls(dsn, settings, connection)

    async def restore(self) -> None:
        if self._loop.is_closed() or self._connection.is_closed():
            self._connection = await parse_dsn(self._dsn).connect(server_settings=self._settings)
        try:
            if self._connection.is_in_transaction():  # a cancel scope has cut `_fetch` short
                await self._connection.execute("ROLLBACK")
            await self._connection.execute(_sql("restore_clock"))
        finally:
            self._connection.terminate()

    async def set(self, moment: datetime) -> None:
        await self._fetch("set_clock", moment)

    async def outlook(self, nodes: Nodes) -> Outlook:
        [[now, busy, next_timer, lanes, holds]] = await self._fetch("outlook")
        holds = [hold or 0 for lane, hold in zip(lanes, holds, strict=True) if nodes.take(lane)]
        deadlines = [now + timedelta(seconds=hold) for hold in holds if math.isfinite(hold)]
        deadline = min(filter(None, [next_timer, *deadlines]), default=None)
        return Outlook(now, not busy and (deadline is None or deadline > now), deadline)

    async def unsettled(self, nodes: Nodes) -> list[str]:
        rows = await self._fetch("unsettled", nodes.names)
        return [f"job {job_id} ({name}) is {state}, after {runs} starts" for job_id, name, state, runs in rows]

    async def _fetch(self, query: str, *arguments: object) -> Sequence[Any]:
        """Asking what a limit allows also writes. That is rolled back, and a clash with a node's claim is no error."""
        async with self._turn:
            while True:
                with suppress(asyncpg.SerializationError):
                    try:
                        await self._connection.execute("BEGIN")
                        return await self._connection.fetch(_sql(query), *arguments)
                    finally:
                        await self._connection.execute("ROLLBACK")
