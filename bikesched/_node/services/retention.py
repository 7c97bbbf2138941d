"""Deleting what is past its retention, which the database works out from the settings of all live nodes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from bikesched._model.settings import Settings
from bikesched._node.services.service import READS_PER_SECOND, Service
from bikesched._store.pool import Pool
from bikesched._store.retention import expire_jobs, expire_rest, expired_buckets, vacuum_is_held_back
from bikesched._store.session import Session

T = TypeVar("T")

INTERVAL = 30.0


class Retention(Service):
    purpose = "delete what is past its retention"

    def __init__(self, pool: Pool, settings: Settings) -> None:
        super().__init__()
        self._pool = pool
        # With a short retention, rounds come sooner and each has less to do.
        halves = [seconds / 2 for seconds in (settings.retention, settings.failed_retention) if seconds is not None]
        self._interval = max(min([INTERVAL, *halves]), 1)
        self._rest_until = 0.0  # while vacuum is held back, deleting frees no space and makes each round longer

    async def work(self) -> float:
        if time.monotonic() < self._rest_until and await self._pool.run(vacuum_is_held_back):
            return self._interval
        buckets, dead_entries = await self._pool.run(expired_buckets)
        self._rest_until = time.monotonic() + dead_entries / READS_PER_SECOND - self._interval
        for bucket in buckets:
            since: datetime | None = datetime.min.replace(tzinfo=UTC)
            while since is not None:
                since = await self._batch(partial(expire_jobs, bucket=bucket, since=since))
        while await self._batch(expire_rest):
            pass
        return self._interval

    async def _batch(self, delete: Callable[[Session], Awaitable[T]]) -> T:
        started = time.monotonic()
        result = await self._pool.run(delete)
        if result:  # more batches follow, so leave the database some time for dispatch
            await asyncio.sleep(min(time.monotonic() - started, 0.1) / 2)
        return result
