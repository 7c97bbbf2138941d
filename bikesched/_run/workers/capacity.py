"""The bound on a node's worker threads, or on its worker processes."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

# Awaits a future on behalf of a job. It is given the capacity that is used up, or None while a process is starting.
Wait = Callable[[asyncio.Future[None], "Capacity | None"], Awaitable[None]]


class Capacity:
    """A semaphore that serves its waiters in order, and that dispatch can read.

    Attributes:
        wanted_by: For each job name whose steps have had to wait here, when one last did.
        on_release: Called when a worker has become free.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.wanted_by: dict[str, float] = {}
        self.on_release: Callable[[], None] | None = None
        self._busy = 0
        self._waiters: dict[asyncio.Future[None], None] = {}  # as an ordered set

    @property
    def free(self) -> int:
        """Negative while calls wait."""
        return self.size - self._busy - len(self._waiters)

    async def acquire(self, wait: Wait) -> None:
        if self._busy < self.size:
            self._busy += 1
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiters[granted] = None
        try:
            await wait(granted, self)
        except BaseException:
            if granted in self._waiters:
                del self._waiters[granted]
            else:
                self.release()
            raise

    def release(self) -> None:
        if self._waiters:
            del self._waiters[first := next(iter(self._waiters))]
            first.set_result(None)
        else:
            self._busy -= 1
        if self.on_release is not None:
            self.on_release()
