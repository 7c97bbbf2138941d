"""Deleting what has been kept long enough."""

from __future__ import annotations

import asyncio
import time
from datetime import UTC, datetime
from typing import Any

from bikesched._model.settings import Settings
from bikesched._node.duty import Duty
from bikesched._store.pool import Pool

INTERVAL = 30.0


class Retention(Duty):
    def __init__(self, pool: Pool, settings: Settings) -> None:
        super().__init__()
        self._pool = pool
        self._events = settings.retention
        kept = {"succeeded": settings.retention, "cancelled": settings.retention, "failed": settings.failed_retention}
        self._kept = {state: seconds for state, seconds in kept.items() if seconds is not None}

    async def work(self) -> float:
        shelves = await self._pool.run(lambda s: s.fetch("old_shelves", list(self._kept), list(self._kept.values())))
        for state, name, queue in shelves:
            since: datetime | None = datetime.min.replace(tzinfo=UTC)
            while since is not None:
                since = await self._batch("expire_jobs", state, name, queue, self._kept[state], since)
        while await self._batch("expire_rest", self._events):
            pass
        # With a short retention, rounds come sooner and each has less to do.
        return min(INTERVAL, max(min(self._kept.values(), default=INTERVAL) / 2, 1))

    async def _batch(self, function: str, *arguments: object) -> Any:
        started = time.monotonic()
        [[result]] = await self._pool.run(lambda session: session.call(function, *arguments))
        if result:  # there is more, and dispatch comes first
            await asyncio.sleep(min(time.monotonic() - started, 0.1) / 2)
        return result
