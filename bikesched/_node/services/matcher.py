"""Working off the inbox: delivering events to waits and results to parents, and granting permits to groups."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from bikesched._node.services.service import Service
from bikesched._store.pool import Pool
from bikesched._store.waking import process_inbox

RECHECK_AFTER = 0.5  # seconds. If another node fails at the entries that it took, no notification says so.
LONGEST_REST = 0.01  # seconds


class Matcher(Service):
    purpose = "deliver events, results and permits"

    def __init__(self, pool: Pool, after_write: Callable[[], None]) -> None:
        super().__init__()
        self._pool = pool
        self._after_write = after_write

    async def work(self) -> float | None:
        began = time.monotonic()
        state = await self._pool.run(process_inbox)
        if state != "blocked":
            self._after_write()
        if state == "more":
            return 0
        if state == "busy":  # a call costs as much as twenty events, so let the next batch grow
            await asyncio.sleep(min(time.monotonic() - began, LONGEST_REST))
        pause = self.pause(blocked=state == "blocked")
        return RECHECK_AFTER if state == "shared" else pause
