"""What waits, steps and `Job` need of a run. `Run` implements these, and documents the members."""

from __future__ import annotations

import asyncio
from typing import Protocol

from bikesched._run.branches import Branches
from bikesched._run.context import RunIdentity, StepWrapper
from bikesched._run.countdown import Countdown
from bikesched._run.journal import Journal
from bikesched._run.outcome import Outcome


class WaitContext(RunIdentity, Protocol):
    """Enough to record a step and to wait until it is settled."""

    outcome: Outcome | None
    unwinding: bool
    claimed: float
    task: asyncio.Task[None] | None

    @property
    def run_timeout(self) -> float | None: ...
    @property
    def journal(self) -> Journal: ...
    @property
    def branches(self) -> Branches: ...


class StepContext(WaitContext, Protocol):
    """Enough to also run the attempts of a step's function."""

    cut_short: bool
    countdown: Countdown | None
    awaiting_workers: int
    step_wrappers: tuple[StepWrapper, ...]

    @property
    def max_attempts(self) -> int: ...
    def log_failure(self, verdict: Outcome, what: str) -> None: ...


class JobContext(StepContext, Protocol):
    """Enough to give a `Job` to a handler or a failure handler."""

    queue: str

    def extend_timeout(self, seconds: float) -> None: ...
    def cancel(self, reason: str | None = None) -> None: ...
