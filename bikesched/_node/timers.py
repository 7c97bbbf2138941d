"""Putting jobs in line when their time comes."""

from __future__ import annotations

from collections.abc import Callable

from bikesched._node.duty import Duty
from bikesched._store.pool import Pool

LONGEST_SLEEP = 50.0  # no notification is sent for a timer that is more than a minute away


class Timers(Duty):
    def __init__(self, pool: Pool, after_write: Callable[[], None]) -> None:
        super().__init__()
        self._pool = pool
        self._after_write = after_write

    async def work(self) -> float | None:
        [[promoted, next_in]] = await self._pool.run(lambda session: session.call("promote"))
        if promoted:
            self._after_write()
        # One that is due and was not promoted is locked, most likely by another node that is promoting it.
        pause = self.pause(blocked=not promoted and next_in is not None and next_in <= 0)
        return pause or min(LONGEST_SLEEP, LONGEST_SLEEP if next_in is None else next_in)
