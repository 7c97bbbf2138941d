"""Working off the inbox: delivering events to waits and results to parents, and granting permits to groups."""

from __future__ import annotations

from collections.abc import Callable

from bikesched._node.services.service import Service
from bikesched._store.pool import Pool
from bikesched._store.waking import process_inbox

RECHECK_AFTER = 0.5  # seconds. If another node fails at the entries that it took, no notification says so.


class Matcher(Service):
    purpose = "deliver events, results and permits"

    def __init__(self, pool: Pool, after_write: Callable[[], None]) -> None:
        super().__init__()
        self._pool = pool
        self._after_write = after_write

    async def work(self) -> float | None:
        state = await self._pool.run(process_inbox)
        if state != "blocked":
            self._after_write()
        if state == "more":
            return 0
        pause = self.pause(blocked=state == "blocked")
        return RECHECK_AFTER if state == "shared" else pause
