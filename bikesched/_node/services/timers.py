"""Making jobs claimable when their timers are due."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime

from bikesched._node.services.service import Service
from bikesched._store.pool import Pool
from bikesched._store.waking import promote_timers

LONGEST_SLEEP = 50.0  # no notification is sent for a timer that is more than a minute away


class Timers(Service):
    purpose = "start the jobs whose timers are due"

    def __init__(self, pool: Pool, after_write: Callable[[], None]) -> None:
        super().__init__()
        self._pool = pool
        self._after_write = after_write
        self._looked_ahead_to: datetime | None = None
        self._crowded_lanes: list[str] = []

    async def work(self) -> float | None:
        batch = await self._pool.run(promote_timers)
        promoted, crowded, next_in = batch["promoted"], batch["crowded"], batch["next_in"]
        if crowded is None:
            self._crowded_lanes = []
        else:
            if not self._crowded_lanes:
                self._looked_ahead_to, self._crowded_lanes = batch["reached"], [crowded]
            await self._look_ahead()
        if promoted:
            self._after_write()
        # A timer that is due and was not promoted is locked, most likely by another node that is promoting it.
        pause = self.pause(blocked=not promoted and next_in is not None and next_in <= 0)
        return pause or min(LONGEST_SLEEP, LONGEST_SLEEP if next_in is None else next_in)

    async def _look_ahead(self) -> None:
        """Promote the timers of other lanes, which would otherwise wait behind a flood of timers in a few.

        Each call continues where the last one stopped, so the flood is read once. A lane that was skipped stays
        skipped until the flood ends, or its later timers would overtake its earlier ones.
        """
        skip = self._looked_ahead_to, self._crowded_lanes
        batch = await self._pool.run(lambda session: promote_timers(session, skip))
        self._looked_ahead_to = batch["reached"]
        if batch["crowded"] is not None:
            self._crowded_lanes.append(batch["crowded"])
