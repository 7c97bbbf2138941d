"""A step that can be undone, and so must not have its effect without leaving a trace."""

from __future__ import annotations

import asyncio
from typing import Any

from bikesched._base.errors import ErrorInfo, SerializationError, Suspended
from bikesched._base.odd_exceptions import is_a
from bikesched._model.info import StepState
from bikesched._run.branches import this_task
from bikesched._run.step import UNDO, Call, Step
from bikesched._run.steps.plan import Plan
from bikesched._store.steps import StepWrite

CALLS: tuple[Call, ...] = ("function", "fallback")


class CompensablePlan(Plan):
    """With `compensate=` or `abort=`, each call is recorded as unknown before it is made, in case the node dies.

    It stays unknown until it returns. The exception is a call that only ever raised by itself and has no `abort=`,
    which counts as having had no effect.
    """

    _returned: Call | None = None  # the call whose value is being recorded

    async def call(self, step: Step) -> Any:
        if not self._is_undoable(step):
            return await super().call(step)
        if step.state == "due" and "fallback" in step.unknown_calls and step.error and self.fallback:
            return await self.fall_back(step, step.error_info)  # the function had already failed for good
        return await self._tracked(step, "function", None)

    async def call_fallback(self, step: Step, error: ErrorInfo) -> Any:
        if not self._is_undoable(step):
            return await super().call_fallback(step, error)
        return await self._tracked(step, "fallback", error)

    async def fall_back(self, step: Step, error: ErrorInfo) -> Any:
        """With `abort=`, the fallback has a key of its own, so that aborting the function does not undo it."""
        if step.own_fallback_key is None and self._is_undoable(step):
            step.own_fallback_key = self.abort is not None
        return await super().fall_back(step, error)

    async def unstorable(self, step: Step, value: object, error: SerializationError) -> None:
        """Only this run has the result, so it compensates now. If that fails, the outcome stays unknown."""
        if self.compensate is not None and await self.undo_now(UNDO + step.name, step.generation, value):
            self._settle(step, self._returned)
            if not step.unknown_calls:  # otherwise unwinding has more to undo, and records that
                await self.record_undone(UNDO + step.name)
        if self.compensate is not None or self.abort is not None:
            await self.run.journal.write(step, self.next_revision(step, "failed", error=ErrorInfo.of(error)))

    def next_revision(self, step: Step, state: StepState, result: str | None = None, **detail: Any) -> StepWrite:
        if state == "succeeded":
            self._settle(step, self._returned)
        if step.unknown_calls:
            detail.update(unknown_calls=step.unknown_calls, compensable=True)
        elif state == "succeeded" and (self.compensate is not None or (step.compensable and self.abort is None)):
            detail["compensable"] = True
        step.compensable = detail.get("compensable")
        return super().next_revision(step, state, result, **detail)

    async def _tracked(self, step: Step, call: Call, error: ErrorInfo | None) -> Any:
        was_known = call not in step.unknown_calls
        # Do not record it again after a crash. Any write resets the job's count of crashes, so a step that keeps
        # killing its process would never be stopped.
        if was_known or step.state != "due" or not step.compensable:
            step.unknown_calls = tuple(each for each in CALLS if each == call or each in step.unknown_calls)
            await self.record_due(step, error=error)
            if self.run.outcome is not None and call == "function":
                if was_known:
                    self._settle(step, call)
                    await self.record_due(step)
                await self.run.branches.refuse()
        try:
            value = await (super().call(step) if error is None else super().call_fallback(step, error))
        except BaseException as raised:
            cut_short = this_task().cancelling() or self.lost_outcome(raised)
            if was_known and not cut_short and self.abort is None:
                self._settle(step, call)
                if is_a(raised, (Suspended, asyncio.CancelledError)):  # it postponed or cancelled the job
                    await self.record_due(step)
            raise
        self._returned = call
        return value

    def _is_undoable(self, step: Step) -> bool:
        """It may also have been cut short before a deploy removed its `compensate=` or `abort=`."""
        return self.compensate is not None or self.abort is not None or bool(step.unknown_calls)

    def _settle(self, step: Step, call: Call | None) -> None:
        step.unknown_calls = tuple(each for each in step.unknown_calls if each != call)
