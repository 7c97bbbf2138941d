"""The test harness's clock: freezing `bikesched_now()`, setting it, and asking what is due. See `sql/clock/`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Self, TypedDict, cast
from uuid import UUID

import asyncpg

from bikesched._store.dsn import Dsn
from bikesched._store.lanes import LaneKey
from bikesched._store.release import read_sql
from bikesched._store.session import Connection, quoted


@dataclass(frozen=True, slots=True)
class Workload:
    """What the database has to do, as of one snapshot.

    Attributes:
        busy: A job is running, or the inbox has entries to match.
        lane_delays: For each lane that has jobs, the seconds until it may start one. Infinite if time will not help.
    """

    now: datetime
    busy: bool
    next_timer: datetime | None
    lane_delays: list[tuple[LaneKey, float]]


class UnsettledJob(TypedDict):
    id: UUID
    name: str
    state: str
    run: int


class FrozenClock:
    """The clock of one schema, which stands still until it is set."""

    def __init__(self, dsn: Dsn, settings: dict[str, str], connection: Connection) -> None:
        self._dsn = dsn
        self._settings = settings
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._connection_lock = asyncio.Lock()

    @classmethod
    async def freeze(cls, dsn: Dsn, schema: str | None, create_tables: Callable[[], Awaitable[None]]) -> Self:
        """Stop the clock at the real time. `create_tables` is called first if the schema has none."""
        # `workload` needs one snapshot, or it could miss a job that changes state between two of its subqueries.
        settings = {"default_transaction_isolation": "repeatable read", "jit": "off"}
        if schema is not None:
            settings["search_path"] = quoted(schema)
        connection = await dsn.connect(server_settings=settings)
        try:
            [tables] = await connection.fetch(_sql("has_tables"))
            if not tables["present"]:
                await create_tables()
            await connection.execute(_sql("stop_clock"))
        except BaseException:
            connection.terminate()
            raise
        return cls(dsn, settings, connection)

    async def restore(self) -> None:
        """Go back to real time, and disconnect."""
        if self._loop.is_closed() or self._connection.is_closed():
            self._connection = await self._dsn.connect(server_settings=self._settings)
        try:
            if self._connection.is_in_transaction():  # A cancel scope has interrupted the rollback in `_fetch`.
                await self._connection.execute("ROLLBACK")
            await self._connection.execute(_sql("restore_clock"))
        finally:
            self._connection.terminate()

    async def set(self, moment: datetime) -> None:
        await self._fetch("set_clock", moment)

    async def workload(self) -> Workload:
        [row] = await self._fetch("workload")
        delays = [(LaneKey.parse(lane), delay or 0) for lane, delay in zip(row["lanes"], row["holds"], strict=True)]
        return Workload(row["now"], row["busy"], row["next_timer"], delays)

    async def unsettled_jobs(self, names: list[str]) -> list[UnsettledJob]:
        """Up to ten jobs that are running, or that are due and have one of these names."""
        return cast(list[UnsettledJob], await self._fetch("unsettled", names))

    async def _fetch(self, query: str, *arguments: object) -> list[asyncpg.Record]:
        """Checking a limit writes rows, so roll back, and try again if those writes conflict with a node's claim."""
        async with self._connection_lock:
            while True:
                with suppress(asyncpg.SerializationError):
                    try:
                        await self._connection.execute("BEGIN")
                        return await self._connection.fetch(_sql(query), *arguments)
                    finally:
                        await self._connection.execute("ROLLBACK")


def _sql(name: str) -> str:
    return read_sql(f"clock/{name}.sql")
