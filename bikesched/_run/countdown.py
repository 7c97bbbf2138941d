"""A timer for timeouts."""

from __future__ import annotations

import asyncio
from collections.abc import Callable


class Countdown:
    """Calls `callback` once it has run for `seconds`. Unlike the loop's own timers, it can be paused and extended."""

    __slots__ = ("_callback", "_due", "_left", "_loop", "_timer")

    def __init__(self, seconds: float, callback: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._callback = callback
        self._left: float | None = seconds  # None unless it is paused
        self._timer: asyncio.TimerHandle | None = None
        self.resume()

    def pause(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer, self._left = None, self._due - self._loop.time()

    def resume(self) -> None:
        if self._left is not None:
            self._due = self._loop.time() + self._left
            self._timer, self._left = self._loop.call_later(self._left, self._end), None

    def extend(self, seconds: float) -> None:
        running = self._timer is not None
        self.pause()
        if self._left is not None:
            self._left += seconds
        if running:
            self.resume()

    def cancel(self) -> None:
        self.pause()
        self._left = None

    def _end(self) -> None:
        self._timer = None
        self._callback()
