"""The overview's numbers. With many jobs they are cached, so that open dashboards put little load on the database."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import datetime

from bikesched import Attention, Bikesched, Counts, QueueInfo

MANY_JOBS = 20_000
TTL_FACTOR = 50  # cache them this many times as long as the queries took, which is 2% of one connection's time
MAX_TTL = 30.0


@dataclass(frozen=True, slots=True)
class Overview:
    as_of: datetime
    counts: Counts
    queues: list[QueueInfo]
    attention: Attention


class OverviewCache:
    def __init__(self, bikesched: Bikesched) -> None:
        self._bikesched = bikesched
        self._latest: Overview | None = None
        self._expires_at = 0.0

    async def current(self) -> Overview:
        started, admin = time.monotonic(), self._bikesched.admin
        if self._latest is not None and started < self._expires_at:
            return self._latest
        overview = Overview(await admin.now(), await admin.counts(), await admin.queues(), await admin.attention())
        if sum(overview.counts.values()) > MANY_JOBS:
            self._latest = overview
            self._expires_at = started + min(TTL_FACTOR * (time.monotonic() - started), MAX_TTL)
        return overview

    def clear(self) -> None:
        self._latest = None
