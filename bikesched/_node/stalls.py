"""Watching the event loop from another thread: whether it is blocked, by which job, and at which line."""

from __future__ import annotations

import asyncio
import gc
import logging
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextvars import Context
from typing import NamedTuple
from uuid import UUID

from bikesched._base.errors import MAX_MESSAGE, storable
from bikesched._codec.concealing import places
from bikesched._run.context import RunIdentity, running

logger = logging.getLogger("bikesched")


class Stall(NamedTuple):
    job_id: UUID | None  # None if no single job is the cause
    location: str


class StallWatch:
    """Make it on the loop that is to be watched, and run `watch` on another.

    Attributes:
        stall: Set from when the loop has been blocked for `stall_timeout` until it turns again.
    """

    def __init__(self, node_timeout: float, stall_timeout: float | None, conceals: bool) -> None:
        self._conceals = conceals
        self.stall: Stall | None = None
        self._stall_after = stall_timeout or math.inf
        self._warn_after = min(1.0, node_timeout / 2)
        self._frozen_after = node_timeout / 2
        self._interval = min(0.5, node_timeout / 8, self._stall_after / 4)
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._lost_time = 0.0  # seconds by which the checks have been late, or the loop stalled
        self._next_check = math.inf

    @property
    def was_frozen(self) -> bool:
        """Whether, since `forget_freezes`, the process stalled, was paused, or had a thread that kept the GIL."""
        return self._lost_time + max(time.monotonic() - self._next_check, 0) >= self._frozen_after

    def forget_freezes(self) -> None:
        self._lost_time = 0

    async def watch(self, on_check: Callable[[], None]) -> None:
        """Returns when the watched loop has been closed."""
        while True:
            answered = threading.Event()
            try:
                self._loop.call_soon_threadsafe(answered.set)
            except RuntimeError:
                return
            asked = culprit_since = time.monotonic()
            warned, culprit = False, None
            await self._pause(on_check)
            while not answered.is_set() and not self._loop.is_closed():
                # Read the clock before the pause, so that a process that was paused as a whole has time to answer.
                now = time.monotonic()
                if (run := self._current_run()) is not culprit:
                    culprit, culprit_since = run, now
                await self._pause(on_check)
                if answered.is_set() or self.stall is not None:
                    continue
                if now - asked >= self._stall_after:
                    # Many jobs that each block a little can fill one turn of the loop. None of those is the cause.
                    self._declare_stall(culprit if now - culprit_since >= self._stall_after / 2 else None)
                elif not warned and now - asked >= self._warn_after - self._interval and self._loop.is_running():
                    warned, stack = True, self._format(self._stack())
                    logger.warning(
                        "the event loop has been blocked for %g s, and no job can go on:\n%s", self._warn_after, stack
                    )
            self.stall = None

    async def _pause(self, on_check: Callable[[], None]) -> None:
        on_check()
        due = self._next_check = time.monotonic() + self._interval
        await asyncio.sleep(self._interval)
        self._lost_time += time.monotonic() - due
        self._next_check = math.inf

    def _declare_stall(self, run: RunIdentity | None) -> None:
        stack = self._stack()
        logger.error(
            "%s has blocked the event loop for stall_timeout, %g s, so this node gives up its jobs:\n%s",
            f"job {run.id} ({run.handler.job.name})" if run else "something",
            self._stall_after,
            self._format(stack),
        )
        location = f"{stack[-1].filename}:{stack[-1].lineno} in {stack[-1].name}" if stack else "an unknown line"
        self._lost_time = math.inf
        self.stall = Stall(run.id if run else None, storable(location, MAX_MESSAGE))

    def _format(self, stack: traceback.StackSummary) -> str:
        if self._conceals:
            return places((frame.filename, frame.lineno, frame.name) for frame in stack)
        return "".join(stack.format()).rstrip()

    def _stack(self) -> traceback.StackSummary:
        frame = sys._current_frames().get(self._thread)
        return traceback.extract_stack(frame, limit=12) if frame else traceback.StackSummary()

    def _current_run(self) -> RunIdentity | None:
        """The run whose handler, or a task that the handler started, is on the loop now."""
        # Task.get_context() is new in Python 3.12.
        referents = gc.get_referents(asyncio.current_task(self._loop))
        run = next((found.get(running) for found in referents if isinstance(found, Context)), None)
        return None if run is None or run.reported else run
