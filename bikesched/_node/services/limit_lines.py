"""Waking the steps that wait for a limit, when time gives it room or something has got stuck in its way."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from bikesched._node.services.service import Service
from bikesched._store.limits import serve_limits
from bikesched._store.pool import Pool


class LimitLines(Service):
    purpose = "wake the steps that wait for limits"

    def __init__(self, pool: Pool, after_write: Callable[[], None]) -> None:
        super().__init__()
        self._pool = pool
        self._after_write = after_write
        self._look_for_stuck = False

    def polled(self, due_in: float) -> None:
        """Only the poll looks for what is stuck, and says so with 0."""
        self._look_for_stuck |= due_in <= 0
        self.wake(due_in)

    async def work(self) -> float | None:
        stuck, self._look_for_stuck = self._look_for_stuck, False
        due_in = await self._pool.run(partial(serve_limits, look_for_stuck=stuck))
        self._look_for_stuck |= stuck and due_in == 0
        self._after_write()
        return due_in
