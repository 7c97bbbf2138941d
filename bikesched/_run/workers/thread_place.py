"""A thread's place among the node's `threads`, which it lends while it waits for another job."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar

from bikesched._run.workers.capacity import Capacity

LEND_AFTER = 0.1  # seconds, so that the reader of a busy stream keeps its place


class ThreadPlace:
    """A thread does not wait to get its place back, since it may hold a lock that the borrower needs."""

    __slots__ = ("_capacity", "_lent", "_loop", "_released", "_timer", "_waits")

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._loop = asyncio.get_running_loop()
        self._waits = 0
        self._lent = self._released = False
        self._timer: asyncio.TimerHandle | None = None

    def count_waits(self, change: int) -> None:
        """Any thread may call this."""
        self._soon(self._count_waits, change)

    def release_soon(self, _: object) -> None:
        """Any thread may call this."""
        self._soon(self.release)

    def release(self) -> None:
        self._released = True
        self._take_back()
        self._capacity.release()

    def _soon(self, callback: Callable[..., None], *args: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(callback, *args, context=Context())

    def _count_waits(self, change: int) -> None:
        self._waits += change
        if not self._waits:
            self._take_back()
        elif self._timer is None and not self._released:
            self._timer = self._loop.call_later(LEND_AFTER, self._lend)

    def _lend(self) -> None:
        self._lent = True
        self._capacity.grow()

    def _take_back(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._lent:
            self._capacity.shrink()
        self._timer, self._lent = None, False


thread_place: ContextVar[ThreadPlace | None] = ContextVar("bikesched.thread_place", default=None)
