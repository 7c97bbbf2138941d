"""Comparing the database's clock with the node's, so that a step of it is noticed on an idle node too."""

from __future__ import annotations

import math
from collections.abc import Callable

from bikesched._node.services.service import Service
from bikesched._store.pool import Pool

SLIGHT_MOVE = 0.01  # seconds; less than bikesched_check_clock takes for a step back
HEARTBEATS_PER_READING = 8


class ClockWatch(Service):
    """A reading costs a transaction. So it is made when a heartbeat shows that the clock may have moved, and now and
    then to follow its drift."""

    def __init__(self, pool: Pool, on_step: Callable[[], None]) -> None:
        super().__init__()
        self._pool = pool
        self._on_step = on_step
        self._lead = math.inf  # how far the clock was ahead of the monotonic one, at the heartbeat of the last reading
        self._heartbeats = 0

    def observe(self, clock: float, at: float) -> None:
        """`clock` is the time in the answer to a heartbeat, which came `at` that monotonic time."""
        self._heartbeats += 1
        if abs(clock - at - self._lead) > SLIGHT_MOVE or self._heartbeats >= HEARTBEATS_PER_READING:
            self._lead, self._heartbeats = clock - at, 0
            self.wake()

    async def work(self) -> None:
        if await self._pool.run(self._pool.clock.read):
            self._on_step()
