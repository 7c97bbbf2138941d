"""Deleting what has been kept long enough. How long that is, all live nodes decide: see bikesched_retention."""

from __future__ import annotations

import asyncio
import time
from datetime import UTC, datetime
from typing import Any

from bikesched._model.settings import Settings
from bikesched._node.service import Service
from bikesched._store.pool import Pool

INTERVAL = 30.0


class Retention(Service):
    def __init__(self, pool: Pool, settings: Settings) -> None:
        super().__init__()
        self._pool = pool
        # With a short retention, rounds come sooner and each has less to do.
        halves = [seconds / 2 for seconds in (settings.retention, settings.failed_retention) if seconds is not None]
        self._interval = max(min([INTERVAL, *halves]), 1)

    async def work(self) -> float:
        for state, name, queue, keep in await self._pool.run(lambda session: session.fetch("expired_buckets")):
            since: datetime | None = datetime.min.replace(tzinfo=UTC)
            while since is not None:
                since = await self._batch("expire_jobs", state, name, queue, keep, since)
        while await self._batch("expire_rest"):
            pass
        return self._interval

    async def _batch(self, function: str, *arguments: object) -> Any:
        started = time.monotonic()
        [[result]] = await self._pool.run(lambda session: session.call(function, *arguments))
        if result:  # there is more, and dispatch comes first
            await asyncio.sleep(min(time.monotonic() - started, 0.1) / 2)
        return result
