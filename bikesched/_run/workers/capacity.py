"""The bound on a node's worker threads, or on its worker processes."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

WANTED_FOR = 5.0  # seconds

# Awaits a future on behalf of a job. It is given the capacity that is used up, or None while a process is starting.
Wait = Callable[[asyncio.Future[Any], "Capacity | None"], Awaitable[None]]


class Capacity:
    """A semaphore that serves its waiters in order, and that dispatch can read.

    Attributes:
        wanted_by: The names of the jobs that have lately had to wait here.
        on_room: Called when a worker has become free, or a name has left `wanted_by`.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.wanted_by: dict[str, asyncio.TimerHandle] = {}
        self.on_room: Callable[[], None] = lambda: None
        self._busy = 0
        self._waiters: dict[asyncio.Future[None], None] = {}  # as an ordered set

    @property
    def free(self) -> int:
        """Negative while calls wait, and maybe after `shrink`."""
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
        if self._waiters and self._busy <= self.size:
            del self._waiters[first := next(iter(self._waiters))]
            first.set_result(None)
        else:
            self._busy -= 1
        self.on_room()

    def grow(self) -> None:
        self.size += 1
        self._busy += 1
        self.release()

    def shrink(self) -> None:
        """More than `size` may then be busy, until one is released."""
        self.size -= 1

    def note_wanted_by(self, name: str) -> None:
        """Only for a while, since other jobs of that name may have steps to do that need no worker."""
        if (timer := self.wanted_by.get(name)) is not None:
            timer.cancel()
        self.wanted_by[name] = asyncio.get_running_loop().call_later(WANTED_FOR, self._forget, name)

    def _forget(self, name: str) -> None:
        del self.wanted_by[name]
        self.on_room()
