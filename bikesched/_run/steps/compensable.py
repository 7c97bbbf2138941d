"""A step that can be undone, and so must not have its effect without leaving a trace."""

from __future__ import annotations

import asyncio
from typing import Any

from bikesched._base.errors import Suspended
from bikesched._model.info import StepState
from bikesched._run.branches import this_task
from bikesched._run.step import Step
from bikesched._run.steps.plan import Plan
from bikesched._store.steps import StepWrite


def cut_short(step: Step) -> bool:
    """Whether an attempt began and its end was never recorded."""
    return step.state == "due" and bool(step.compensable)


class CompensablePlan(Plan):
    """It is recorded as due and compensable before each attempt. If the node then dies and the job is cancelled,
    the run that undoes the job knows to finish this step first."""

    async def call(self, step: Step) -> Any:
        # Do not record it again after a crash. Any write resets the job's count of crashes, so a step that keeps
        # killing its process would never be stopped.
        if not cut_short(step):
            await self._record_due(step, compensable=True)
            if self.run.outcome is not None:
                await self._record_due(step)
                await self.run.branches.refuse()
        try:
            return await super().call(step)
        except (Suspended, asyncio.CancelledError):
            if not this_task().cancelling():  # the function itself postponed or cancelled the job
                await self._record_due(step)
            raise

    def next_revision(self, step: Step, state: StepState, result: str | None = None, **detail: Any) -> StepWrite:
        step.compensable = detail.get("compensable")
        return super().next_revision(step, state, result, **detail)

    async def _record_due(self, step: Step, **detail: Any) -> None:
        attempt = step.attempts
        await self.run.journal.write(step, self.next_revision(step, "due", **detail)._replace(attempts=attempt - 1))
        step.attempts = attempt
