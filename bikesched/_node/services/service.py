"""The base class of a node's background services."""

from __future__ import annotations

import asyncio
import math
import time

from bikesched._base.backoff import Backoff
from bikesched._base.retries import FailingLoops, Retries

# A routine check that has to read an index from its start comes round less often while dead entries pile up there,
# so that on average it reads no more entries than this.
READS_PER_SECOND = 2000


class Service:
    """Does its `work` whenever it is woken. A wake-up that comes during the work is not lost.

    Attributes:
        purpose: Completes the sentence "cannot ...", for the log and `health()`.
        working_since: When the work that is under way began, on the monotonic clock. Infinite if there is none.
    """

    purpose = "do its background work"

    def __init__(self) -> None:
        self.failing = FailingLoops()
        self.working_since = math.inf
        self._loop = asyncio.get_running_loop()
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._while_blocked = Backoff(0.002, 1.0)

    async def work(self) -> float | None:
        """Returns the seconds after which to work again, or None to wait until woken."""
        raise NotImplementedError

    def wake(self, after: float = 0) -> None:
        """Do the work after at most that many seconds."""
        if after <= 0:
            self._due.set()
        elif (at := self._loop.time() + after) < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_later(after, self._on_timer), at

    def pause(self, blocked: bool) -> float | None:
        """The seconds to wait while another transaction's lock blocks the work, growing each time. Otherwise None."""
        if blocked:
            return self._while_blocked.next()
        self._while_blocked.reset()
        return None

    async def run(self) -> None:
        try:
            with Retries(self.failing, self.purpose, 0.2, 12.8) as retries:
                while True:
                    await self._due.wait()
                    self._due.clear()
                    try:
                        again = await self._timed_work()
                        retries.succeeded()
                    except Exception as error:
                        await retries.wait_after(error)
                        again = 0
                    if again is not None:
                        self.wake(again)
        finally:
            if self._timer is not None:
                self._timer.cancel()

    async def _timed_work(self) -> float | None:
        self.working_since = time.monotonic()
        try:
            return await self.work()
        finally:
            self.working_since = math.inf

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._due.set()
