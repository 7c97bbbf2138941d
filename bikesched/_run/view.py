"""A running job as replay checking and integrations see it."""

from __future__ import annotations

import asyncio
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from bikesched._base.errors import BikeschedError
from bikesched._model.info import BOOKKEEPING
from bikesched._run.job import Job
from bikesched._run.journal import StepHook
from bikesched._run.outcome import Outcome


class RunView:
    """Reads the steps of a job's run, and can restart or fail the run."""

    def __init__(self, job: Job[Any, Any]) -> None:
        self._run = job._run
        self._steps = job._run.journal.steps
        self.unwinding = job._run.unwinding

    @property
    def handler_task(self) -> asyncio.Task[None]:
        """A task that asks for this after the handler has ended is cancelled, as it would be at a step."""
        if self._run.task is None:
            raise asyncio.CancelledError
        return self._run.task

    def order_slow_branches(self) -> None:
        """For a library that takes many loop turns, or threads, between two steps. See `completion_order.py`."""
        self._run.branches.are_slow = True

    def follow(self, hook: StepHook) -> None:
        """Call the hook at each further step of this run."""
        self._run.journal.hook = hook

    def is_recorded(self, name: str) -> bool:
        return name in self._steps and self._steps[name].state != "new"

    def is_settled(self, name: str) -> bool:
        return name in self._steps and self._steps[name].settled

    @property
    def was_retried(self) -> bool:
        """`handle.retry()` resets steps, after which the handler may rightly go another way."""
        return any(step.generation for step in self._steps.values())

    @property
    def unreached(self) -> list[str]:
        reached = self._run.journal.reached
        return sorted(
            name for name, step in self._steps.items() if name not in reached and step.kind not in BOOKKEEPING
        )

    def kept_awake(self) -> AbstractContextManager[None]:
        """The run does not suspend inside the block."""
        return self._run.branches.kept_awake()

    async def restart(self) -> NoReturn:
        """Release the job, so that its handler runs again from the top."""
        await self._run.branches.leave(Outcome("released"))

    def fail(self, error: BikeschedError) -> NoReturn:
        self._run.journal.misuse(error)
