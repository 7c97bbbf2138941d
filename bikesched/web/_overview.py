"""The overview's numbers. With many jobs they are cached, so that open dashboards put little load on the database."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime

from bikesched import Attention, Bikesched, Counts, NameStatistics, QueueInfo

MANY_JOBS = 20_000
TTL_FACTOR = 50  # cache them this many times as long as the queries took, which is 2% of one connection's time
MAX_TTL = 30.0

# What job names can be ranked by, the largest first. Ties keep the order of `admin.statistics`, which is worst first.
RANKINGS: Mapping[str, Callable[[NameStatistics], float]] = {
    "worst": lambda each: 0,
    "failures": lambda each: each.failed_attempts + each.failed_steps,
    "backlog_age": lambda each: each.oldest_due_age or 0,
    "run_time": lambda each: each.p95_run_time or 0,
}


@dataclass(frozen=True, slots=True)
class Overview:
    as_of: datetime
    counts: Counts
    queues: list[QueueInfo]
    attention: Attention
    names: list[NameStatistics]

    def ranked(self, ranking: str) -> list[NameStatistics]:
        return sorted(self.names, key=RANKINGS[ranking], reverse=True)


class OverviewCache:
    def __init__(self, bikesched: Bikesched) -> None:
        self._bikesched = bikesched
        self._latest: Overview | None = None
        self._expires_at = 0.0

    async def current(self) -> Overview:
        started, admin = time.monotonic(), self._bikesched.admin
        if self._latest is not None and started < self._expires_at:
            return self._latest
        overview = Overview(
            await admin.now(),
            await admin.counts(),
            await admin.queues(),
            await admin.attention(),
            await admin.statistics(),
        )
        if sum(overview.counts.values()) > MANY_JOBS:
            self._latest = overview
            self._expires_at = started + min(TTL_FACTOR * (time.monotonic() - started), MAX_TTL)
        return overview

    def clear(self) -> None:
        self._latest = None
