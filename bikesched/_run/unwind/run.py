"""Adds undoing to a run: children, compensations and the failure handler, or the leftovers of a job that succeeds."""

from __future__ import annotations

import json
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from bikesched._base.errors import ErrorInfo, SerializationError
from bikesched._run.job import Job
from bikesched._run.outcome import Outcome
from bikesched._run.run import Run
from bikesched._run.step import UNWINDING
from bikesched._run.unwind.compensations import PARENT_KINDS, compensate
from bikesched._run.unwind.failure_handler import call_failure_handler, failed_job
from bikesched._run.unwind.leftovers import record_leftovers, undo_leftovers
from bikesched._run.unwind.records import RETURNED, own_steps
from bikesched._run.unwind.setbacks import count_setback, forget_setbacks
from bikesched._run.waits.record import wait

logger = logging.getLogger("bikesched")


class UndoableRun(Run):
    """Runs the handler, unless the job has steps to undo.

    Each part of undoing is a recorded step, so it goes on from where it was after a crash or a pause between retries.
    """

    __slots__ = ()

    def execute(self) -> Coroutine[Any, Any, Outcome]:
        if self._journal is not None and RETURNED in self._journal.steps:
            self.unwinding, self._journal.mark = True, None
        return self._undo() if self.unwinding else Run.execute(self)

    def puts_off_success(self) -> bool:
        assert self.outcome is not None
        if (
            self.outcome.kind not in ("succeeded", "restarted")
            or self.unwinding
            or not record_leftovers(self, self.outcome)
        ):
            return False
        self.outcome = Outcome("released")
        return True

    def failure(self, error: BaseException) -> Outcome:
        return Outcome("postponed", delay=count_setback(self, error)) if self.unwinding else super().failure(error)

    def fail_now(self, error: Exception) -> None:
        """While undoing, the error fails only the compensation or failure handler that raised it."""
        if not self.unwinding:
            super().fail_now(error)

    def cancel(self, reason: str | None = None) -> None:
        """Only `cancel(compensate=False)` interrupts undoing. The next run then leaves the rest as it is."""
        if not self.unwinding:
            super().cancel(reason)
        elif self.claim["fate"] is None or json.loads(self.claim["fate"])["compensate"]:
            self.stop_unless_compensating()

    async def _undo(self) -> Outcome:
        job = self.job = failed_job(self, self._best_payload())
        work = self._undo_leftovers if self.claim["fate"] is None else self._unwind
        outcome: Outcome | None = None

        async def unwind(job: Job[Any]) -> None:
            nonlocal outcome
            outcome = await work(job)

        # Middleware may set up what compensations need. If it raises or skips the call, unwind without it.
        with suppress(Exception):
            await self.through_middleware(job, unwind)
        self.journal.reached.clear()
        outcome = outcome or await work(job)
        forget_setbacks(self)
        return outcome

    async def _unwind(self, job: Job[Any]) -> Outcome:
        fate = json.loads(self.claim["fate"] or "")
        if any(step.kind in PARENT_KINDS for step in own_steps(self)):
            await wait(self, UNWINDING + "children", "children", children={"count": 0})
        not_undone = await compensate(self, self._best_payload) if fate["compensate"] else []
        if fate["ending"] == "failed":
            await call_failure_handler(self, job, self.node.builder.codecs.texts.reveal_error(fate["error"]))
        if not not_undone:
            return Outcome("unwound", final_state=fate["ending"])
        return self._not_undone("; ".join(not_undone[:5]), keeps_error=fate["ending"] == "failed")

    async def _undo_leftovers(self, _: Job[Any]) -> Outcome:
        outcome, not_undone = await undo_leftovers(self, self._best_payload)
        if not not_undone:
            return outcome
        problem = "; ".join(not_undone[:5])
        return self._not_undone(f"{problem}. The handler has returned, and its other steps stay done")

    def _not_undone(self, problem: str, keeps_error: bool = False) -> Outcome:
        error, texts = ErrorInfo("CompensationFailed", problem), self.node.builder.codecs.texts
        logged = texts.logged(error) if texts.conceals else problem
        logger.error("job %s (%s) could not be undone: %s", self.id, self.handler.job.name, logged)
        return Outcome("unwound", error=None if keeps_error else error, final_state="compensation_failed")

    def _best_payload(self) -> object:
        """The payload, untyped or as text if it does not fit its type: a failure handler may need to save it."""
        with suppress(SerializationError):
            return self.load_payload()
        with suppress(SerializationError):
            return self.node.builder.codecs.of(Any).load(self.claim["payload"], "the payload")
        return self.claim["payload"]
