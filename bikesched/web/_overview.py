"""The overview's numbers. With many jobs they are shared for a while, so that open dashboards cost nodes little."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import datetime

from bikesched import Attention, Bikesched, Counts, QueueInfo

MANY_JOBS = 20_000
REST = 50  # times as long as reading them took, which keeps it to 2% of one connection's time
LONGEST_REST = 30.0


@dataclass(frozen=True, slots=True)
class Overview:
    as_of: datetime
    counts: Counts
    queues: list[QueueInfo]
    attention: Attention


class Overviews:
    def __init__(self, bikesched: Bikesched) -> None:
        self._bikesched = bikesched
        self._latest: Overview | None = None
        self._good_until = 0.0

    async def current(self) -> Overview:
        started, admin = time.monotonic(), self._bikesched.admin
        if self._latest is not None and started < self._good_until:
            return self._latest
        overview = Overview(await admin.now(), await admin.counts(), await admin.queues(), await admin.attention())
        if sum(overview.counts.values()) > MANY_JOBS:
            self._latest = overview
            self._good_until = started + min(REST * (time.monotonic() - started), LONGEST_REST)
        return overview

    def forget(self) -> None:
        self._latest = None
