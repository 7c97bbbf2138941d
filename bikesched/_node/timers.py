"""Putting jobs in line when their time comes."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime

from bikesched._node.service import Service
from bikesched._store.pool import Pool

LONGEST_SLEEP = 50.0  # no notification is sent for a timer that is more than a minute away


class Timers(Service):
    def __init__(self, pool: Pool, after_write: Callable[[], None]) -> None:
        super().__init__()
        self._pool = pool
        self._after_write = after_write
        self._looked_ahead_to: datetime | None = None
        self._crowded_lanes: list[str] = []

    async def work(self) -> float | None:
        [[promoted, reached, crowded, next_in]] = await self._pool.run(lambda session: session.call("promote_timers"))
        if crowded is None:
            self._crowded_lanes = []
        else:
            if not self._crowded_lanes:
                self._looked_ahead_to, self._crowded_lanes = reached, [crowded]
            await self._look_ahead()
        if promoted:
            self._after_write()
        # One that is due and was not promoted is locked, most likely by another node that is promoting it.
        pause = self.pause(blocked=not promoted and next_in is not None and next_in <= 0)
        return pause or min(LONGEST_SLEEP, LONGEST_SLEEP if next_in is None else next_in)

    async def _look_ahead(self) -> None:
        """Lets the timers of other lanes overtake a flood.

        It goes on from where it was, so it reads the flood once. A lane that it has passed over stays so until the
        flood ends, or that lane's later timers would overtake its earlier ones.
        """
        [[_, self._looked_ahead_to, crowded, _]] = await self._pool.run(
            lambda session: session.call("promote_timers", self._looked_ahead_to, self._crowded_lanes)
        )
        if crowded is not None:
            self._crowded_lanes.append(crowded)
