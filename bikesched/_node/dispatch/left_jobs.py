"""Leaving the jobs whose keys this node lacks to a node that has them."""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import Callable
from uuid import UUID

from bikesched._base.backoff import grown
from bikesched._run.run import Run

logger = logging.getLogger("bikesched")

STAND_BACK = 0.25  # seconds for which the node claims no job of that name
STAND_BACK_EVERY = 2.0  # so that it still runs the jobs of that name which it can read
FIRST_DELAY, LONGEST_DELAY = 0.5, 60.0
LOOKS_PER_SECOND = 200  # the delay grows with the number of such jobs, so that they take little of the node's time
REMEMBERED = 100_000  # jobs
FORGET_AFTER = 600.0  # seconds
LOG_EVERY = 60.0


class LeftJobs:
    """The node hands such a job back and briefly claims none of its name, so that a slower node can get it.

    If it comes back all the same, no other node was free for it, and it is put off for longer each time.

    Attributes:
        standing_back: The job names that the node does not claim now.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self.standing_back: set[str] = set()
        self._wake = wake
        self._delays: dict[UUID, tuple[int, bool]] = {}  # how often it was put off, and whether that was the last time
        self._stood_back_at: dict[str, float] = {}
        self._logged_at: dict[str, float] = {}
        self._latest: tuple[float, str] | None = None

    @property
    def problem(self) -> str | None:
        """For `health()`: the latest such job, unless it is long ago."""
        return self._latest[1] if self._latest and time.monotonic() - self._latest[0] < 2 * LONGEST_DELAY else None

    def leave(self, run: Run, key: str) -> float | None:
        """Returns the seconds for which to put the job off."""
        now, name = time.monotonic(), run.handler.job.name
        if self._latest and now - self._latest[0] > FORGET_AFTER:
            self._delays.clear()
        self._report(now, key, f"this node lacks the key {key}, and leaves job {run.id} ({name}) to one that has it")
        delays, was_put_off = self._delays.pop(run.id, (0, True))
        if len(self._delays) >= REMEMBERED:
            self._delays.popitem()
        if was_put_off and self._stand_back(name, now):
            self._delays[run.id] = delays, False
            return None
        self._delays[run.id] = delays + 1, True
        delay = max(grown(FIRST_DELAY, 2, delays, LONGEST_DELAY), len(self._delays) / LOOKS_PER_SECOND)
        return delay * random.uniform(0.75, 1)

    def _stand_back(self, name: str, now: float) -> bool:
        if now - self._stood_back_at.get(name, -STAND_BACK_EVERY) >= STAND_BACK_EVERY:
            self._stood_back_at[name] = now
            self.standing_back.add(name)
            asyncio.get_running_loop().call_later(STAND_BACK, self._step_forward, name)
        return name in self.standing_back

    def _step_forward(self, name: str) -> None:
        self.standing_back.discard(name)
        self._wake()

    def _report(self, now: float, key: str, problem: str) -> None:
        self._latest = now, problem
        if now - self._logged_at.get(key, -LOG_EVERY) >= LOG_EVERY:
            self._logged_at[key] = now
            logger.warning("%s. Pass serializer=Encrypted(keys) with that key", problem)
