"""Logging the line of code that blocks the event loop."""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
import traceback

logger = logging.getLogger("bikesched")


class StallWatch:
    """Make it on the loop that is to be watched, and run `watch` on another."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()

    async def watch(self) -> None:
        """Returns when the watched loop has been closed."""
        answered = threading.Event()
        answered.set()
        logged = False
        while not self._loop.is_closed():
            if answered.is_set():
                answered.clear()
                logged = False
                try:
                    self._loop.call_soon_threadsafe(answered.set)
                except RuntimeError:
                    return
            elif not logged and self._loop.is_running() and (frame := sys._current_frames().get(self._thread)):
                logged = True
                where = "".join(traceback.format_stack(frame, limit=8)).rstrip()
                logger.warning(
                    "the event loop has been blocked for %g s, and no job can go on:\n%s", self._timeout, where
                )
            await asyncio.sleep(self._timeout)
