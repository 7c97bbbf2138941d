"""Noticing that a statement of dispatch, matching, timers or steps is taking too long, for `health()`."""

from __future__ import annotations

import asyncio
import time

from bikesched._node.dispatch.dispatcher import Dispatcher
from bikesched._node.services.service import Service
from bikesched._store.steps import StepStore

STUCK_AFTER = 5.0  # seconds that one such statement may take before the node is not healthy


class StuckWatch:
    def __init__(self, dispatcher: Dispatcher, matcher: Service, timers: Service, steps: StepStore) -> None:
        self._dispatcher = dispatcher
        self._matcher = matcher
        self._timers = timers
        self._steps = steps
        self._dispatches: dict[asyncio.Future[None], float] = {}  # when each statement in flight was first seen

    def problems(self) -> list[str]:
        """A sentence for each of dispatch, matching, timers and steps, if its statement is taking too long."""
        now = time.monotonic()
        since = {
            "dispatch": self.sample_dispatch(),
            "matching": self._matcher.working_since,
            "the starting of due timers": self._timers.working_since,
            "the storing or reading of steps": self._steps.working_since,
        }
        return [
            f"{what} has made no progress for {now - began:.0f} s: its statement may be waiting for a lock"
            for what, began in since.items()
            if now - began >= STUCK_AFTER
        ]

    def sample_dispatch(self) -> float:
        """Since when a statement has been in flight. Sampling this at each beat costs dispatch nothing."""
        now = time.monotonic()
        self._dispatches = {statement: self._dispatches.get(statement, now) for statement in self._dispatcher.in_flight}
        return min(self._dispatches.values(), default=now)
