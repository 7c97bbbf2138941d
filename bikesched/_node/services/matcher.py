"""Working off the inbox: delivering events to waits and results to parents, and granting permits to groups."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import partial

from bikesched._node.services.service import Service
from bikesched._store.pool import Pool
from bikesched._store.waking import process_inbox

RECHECK_AFTER = 0.5  # seconds. If another node fails at the entries that it took, no notification says so.
LONGEST_REST = 0.01  # seconds
LONGEST_PUT_OFF = 0.25  # seconds for which a busy node leaves the entries that have met a lock


class Matcher(Service):
    purpose = "deliver events, results and permits"

    def __init__(self, pool: Pool, after_write: Callable[[], None]) -> None:
        super().__init__()
        self._pool = pool
        self._after_write = after_write
        self._put_off_until = 0.0  # on the monotonic clock

    async def work(self) -> float | None:
        began = time.monotonic()
        with_put_off = began >= self._put_off_until
        state = await self._pool.run(partial(process_inbox, with_put_off=with_put_off))
        if state != "blocked":
            self._after_write()
        if state == "more":
            return 0
        if state == "busy":  # a call costs as much as twenty events, so let the next batch grow
            await asyncio.sleep(min(time.monotonic() - began, LONGEST_REST))
        if not with_put_off:
            return max(self._put_off_until - time.monotonic(), 0)
        if pause := self.pause(blocked=state == "blocked"):
            self._put_off_until = time.monotonic() + min(pause, LONGEST_PUT_OFF)
        return RECHECK_AFTER if state == "shared" else pause
