"""The shape that a node's background services share."""

from __future__ import annotations

import asyncio
import logging
import math

logger = logging.getLogger("bikesched")

FIRST_PAUSE, LONGEST_PAUSE = 0.002, 1.0


class Service:
    """Does its `work` whenever it is woken. A wake-up that comes during the work is not lost."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._pause = FIRST_PAUSE

    async def work(self) -> float | None:
        """Returns the seconds after which to work again, or None to wait until woken."""
        raise NotImplementedError

    def wake(self, after: float = 0) -> None:
        """Work no later than that."""
        if after <= 0:
            self._due.set()
        elif (at := self._loop.time() + after) < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_later(after, self._ring), at

    def pause(self, blocked: bool) -> float | None:
        """For `work` to return when somebody's lock may be in its way: a pause that grows while it is."""
        pause, self._pause = self._pause, min(self._pause * 2, LONGEST_PAUSE) if blocked else FIRST_PAUSE
        return pause if blocked else None

    async def run(self) -> None:
        failures = 0
        try:
            while True:
                await self._due.wait()
                self._due.clear()
                try:
                    again, failures = await self.work(), 0
                except Exception:
                    failures += 1
                    logger.exception("the node's service %r failed, and goes on", type(self).__name__)
                    await asyncio.sleep(0.1 * 2 ** min(failures, 7))
                    again = 0
                if again is not None:
                    self.wake(again)
        finally:
            if self._timer is not None:
                self._timer.cancel()

    def _ring(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._due.set()
