"""A step that checks again and again, with the job released in between."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from bikesched._base.arguments import optional_seconds, seconds
from bikesched._base.backoff import grown
from bikesched._base.errors import InvalidArgument
from bikesched._model.info import StepState
from bikesched._model.typed import PollOptions, refuse_unknown
from bikesched._run.arguments import when
from bikesched._run.step import Step
from bikesched._run.steps.plan import NOTHING, Plan
from bikesched._run.waits.events import event_and_key
from bikesched._store.steps import StepWrite


@dataclass(slots=True)
class PollPlan(Plan):
    """`attempts` counts only the checks that raised in a row, so that the retry policy bounds those alone."""

    every: float = 0
    max_every: float = 0
    limit: float | datetime | None = None
    events: list[tuple[str, str, str]] | None = None
    reached: float = field(default_factory=time.monotonic)

    def configure(self, every: object = None, **options: Any) -> None:
        refuse_unknown(options, PollOptions)
        self.every = seconds(every, "every", positive=True)
        self.max_every = optional_seconds(options.get("max_every"), "max_every", positive=True) or self.every
        if self.max_every < self.every:
            raise InvalidArgument("max_every must not be shorter than every")
        if options.get("timeout") is not None:
            self.limit = when(options["timeout"], "timeout")
        if options.get("wake_on") is not None:
            event, key = event_and_key(options["wake_on"], "wake_on")
            self.events = [("", event.name, key)]

    async def succeed(self, step: Step, value: object) -> Any:
        if value is not None and value is not False:
            return await Plan.succeed(self, step, value)
        step.attempts = 0
        pause = grown(self.every, 2, step.revision, self.max_every)
        await self.run.journal.write(step, self.next_revision(step, "waiting", pause=pause), self.emitted(kept=True))
        return NOTHING

    def next_revision(self, step: Step, state: StepState, result: str | None = None, **detail: Any) -> StepWrite:
        if state == "waiting" and step.overdue:  # that was the last check, at the deadline
            state = "timed_out"
        elif state == "waiting":
            detail["events"] = self.events
            if isinstance(self.limit, datetime):
                detail["until"] = self.limit
            elif self.limit is not None:
                detail["timeout"] = self.limit - (time.monotonic() - self.reached)
        return Plan.next_revision(self, step, state, result, **detail)
