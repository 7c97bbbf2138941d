"""Reading the database's clock after each heartbeat, so that a step of it is noticed on an idle node too."""

from __future__ import annotations

from collections.abc import Callable

from bikesched._node.services.service import Service
from bikesched._store.pool import Pool


class ClockWatch(Service):
    def __init__(self, pool: Pool, on_step: Callable[[], None]) -> None:
        super().__init__()
        self._pool = pool
        self._on_step = on_step

    async def work(self) -> None:
        if await self._pool.run(self._pool.clock.read):
            self._on_step()
