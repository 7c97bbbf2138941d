"""What a handler can ask of its job, and do to it, without recording a step."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import NoReturn
from uuid import UUID

from pydantic import TypeAdapter

from bikesched._base import arguments as check
from bikesched._base.arguments import Duration
from bikesched._base.errors import Suspended, UsageError
from bikesched._model.info import Occurrence
from bikesched._run.arguments import When, checked, duration_or_until, when
from bikesched._run.context import stepping
from bikesched._run.outcome import Outcome, permanent
from bikesched._run.protocols import JobContext
from bikesched._run.step import step_name


class JobBasics:
    __slots__ = ("_prefix", "_run")

    _run: JobContext
    _prefix: str  # keeps a failure handler's steps apart from the handler's

    @property
    def id(self) -> UUID:
        """The job's id, a UUIDv7."""
        return UUID(int=self._run.id.int)

    @property
    def name(self) -> str:
        """The name that the handler is declared under."""
        return self._run.handler.job.name

    @property
    def queue(self) -> str:
        """The queue that the job was taken from."""
        return self._run.queue

    @property
    def attempt(self) -> int:
        """Counts from 1. Waits, step retries, crashes and shutdowns use none."""
        return self._run.claim["attempt"]

    @property
    def max_attempts(self) -> int:
        """The attempt whose failure is final."""
        return self._run.max_attempts

    @property
    def reference(self) -> str | None:
        """The `reference=` that the job was scheduled with, or inherited from its parent."""
        return self._run.claim["reference"]

    @property
    def group(self) -> str | None:
        """The `group=` that the job was scheduled with."""
        return self._run.claim["group_key"]

    @property
    def created_at(self) -> datetime:
        """When the job was scheduled, by the database's clock."""
        return datetime.fromtimestamp(self._run.claim["created_at"], UTC)

    @property
    def metadata(self) -> Mapping[str, object]:
        """What `metadata=` and the `on_schedule` hooks gave when the job was scheduled."""
        return json.loads(self._run.claim["metadata"] or "{}")  # type: ignore[no-any-return]

    @property
    def occurrence(self) -> Occurrence | None:
        """Which tick this is, if a recurrence made the job."""
        text = self._run.claim["occurrence"]
        return None if text is None else _occurrence_adapter().validate_json(text)

    async def postpone(self, duration: When | None = None, *, until: datetime | None = None) -> NoReturn:
        """Run again after a duration or at a moment, using no attempt. Inside a step, that step runs again too."""
        with checked(None):
            later = when(duration_or_until(duration, until), "postpone's duration")
        outcome = Outcome("postponed", at=later) if isinstance(later, datetime) else Outcome("postponed", delay=later)
        branches = self._run.branches
        if (step := stepping.get()) is not None:
            step._postponed = True
            branches.leaving = branches.leaving or outcome
            raise Suspended
        await branches.leave(outcome)

    async def cancel(self, reason: str | None = None) -> NoReturn:
        """End the job as `cancelled`, after compensating its steps."""
        with checked(None):
            reason = check.reason_of(reason)
        if self._run.unwinding:
            raise permanent(UsageError("a job that is being undone cannot be cancelled"))
        self._run.cancel(reason)
        while True:
            await self._run.branches.park(None)

    def extend_timeout(self, duration: Duration) -> None:
        """Add to this run's `run_timeout`, if it has one."""
        with checked(None):
            self._run.extend_timeout(check.seconds(duration, "duration"))

    async def progress(self, done: float, total: float | None, message: str | None = None) -> None:
        """Report progress, for `JobInfo.progress` and `handle.watch()`. It may be called inside a step."""
        with checked(None):
            report = {"done": check.number(done, "done"), "message": check.reason_of(message, "message")}
            report["total"] = None if total is None else check.number(total, "total")
        run = self._run
        if run.outcome is None:
            await run.node.steps.report_progress(
                run.id, run.number, run.node.builder.codecs.texts.conceal_progress(report)
            )

    def _name(self, name: object, catch_up: object = False, **inputs: object) -> str:
        """The name that the step is stored under. It also shows the call's `inputs` to the journal's hook."""
        stored = self._prefix + step_name(name)
        if catch_up is not False and check.flag(catch_up, "catch_up"):
            self._run.journal.catching_up.add(stored)
        if (hook := self._run.journal.hook) is not None:
            hook.called(stored, inputs)
        return stored


@cache
def _occurrence_adapter() -> TypeAdapter[Occurrence]:
    return TypeAdapter(Occurrence)
