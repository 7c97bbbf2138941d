"""Settling a call whose outcome is unknown: by making it again under its key, or by aborting it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from bikesched._base.errors import PermanentError, SerializationError
from bikesched._run.abandoned_threads import thread_ended
from bikesched._run.context import CurrentStep
from bikesched._run.step import Call, Step
from bikesched._run.steps.plan import NOTHING, Plan

FRESH_ATTEMPTS = 3


@dataclass(slots=True, kw_only=True)
class OutcomePlan(Plan):
    """It has a record of its own. Were `subject` given the result, a replay of the handler could take another way."""

    subject: Step
    unknown_call: Call
    undo_name: str

    def current(self, step: Step) -> CurrentStep:
        subject, generation = self.subject, self.subject.key_generation(self.unknown_call)
        return CurrentStep(self.run.id, subject.name, subject.attempts + step.attempts, generation)

    async def call(self, step: Step) -> Any:
        if step.attempts > FRESH_ATTEMPTS:
            step.attempts = FRESH_ATTEMPTS
            raise PermanentError("its last attempt was cut short too")
        # The attempt counts before it is made, since this may be the step that kills its process.
        await self.run.journal.write(step, self.next_revision(step, "due"))
        if self.run.outcome is not None:
            await self.run.branches.refuse()
        return await self.invoke(self.fn, self.args, self.unknown_call, process=self.process)

    async def succeed(self, step: Step, value: object) -> Any:
        try:
            write, _ = self.success(step, value)
        except SerializationError as error:
            if await self.undo_now(self.undo_name, step.generation, value):
                await self.record_undone(self.undo_name)
                write = self.next_revision(step, "succeeded")
            else:
                return await self._fail(step, PermanentError(f"{error}, and undoing it on the spot failed"))
        await self.run.journal.write(step, write, self.emitted(kept=True))
        return NOTHING

    def recorded_value(self, step: Step) -> None:
        """The result is loaded when it is compensated."""


@dataclass(slots=True, kw_only=True)
class AbortPlan(Plan):
    subject: Step

    async def call(self, step: Step) -> Any:
        await self.invoke(self._threads_ended, ())
        await self.record_beginning(step)
        return await self.invoke(self.fn, self.args)

    async def _threads_ended(self) -> None:
        """A thread of the step that is still running could have its effect after the abort."""
        for call in self.subject.unknown_calls:
            await thread_ended(self.run, (self.run.id, self.subject.name, call))
