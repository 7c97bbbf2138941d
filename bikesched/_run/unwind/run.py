"""The run of a job that has failed for good or been cancelled: children, compensations, the failure handler."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from typing import Any

from bikesched._base.errors import ErrorInfo, SerializationError
from bikesched._run.job import Job
from bikesched._run.outcome import Outcome
from bikesched._run.run import Run
from bikesched._run.step import UNWINDING
from bikesched._run.unwind.compensations import PARENT_KINDS, compensate
from bikesched._run.unwind.failure_handler import call_failure_handler, failed_job
from bikesched._run.unwind.records import own_steps
from bikesched._run.waits.record import wait

logger = logging.getLogger("bikesched")


class Unwinding(Run):
    """Each part is a recorded step, so it goes on from where it was after a crash or a pause between retries."""

    unwinding = True

    async def execute(self) -> Outcome:
        job = failed_job(self, self._best_payload())
        outcome: Outcome | None = None

        async def unwind(job: Job[Any]) -> None:
            nonlocal outcome
            outcome = await self._unwind(job)

        # Middleware may set up what compensations need. If it raises or skips the call, unwind without it.
        with suppress(Exception):
            await self.through_middleware(job, unwind)
        self.journal.reached.clear()
        return outcome or await self._unwind(job)

    def failure(self, error: BaseException) -> Outcome:
        logger.error(
            "could not go on undoing job %s (%s); trying again", self.id, self.handler.job.name, exc_info=error
        )
        return Outcome("postponed", delay=10)

    def fail_now(self, error: Exception) -> None:
        """The job has failed already, so the error fails only the compensation or failure handler that raised it."""

    def cancel(self, reason: str | None = None) -> None:
        """Only `cancel(compensate=False)` interrupts undoing. The next run then leaves the rest as it is."""
        if json.loads(self.claim["fate"] or "")["compensate"]:
            self.stop_unless_compensating()

    async def _unwind(self, job: Job[Any]) -> Outcome:
        fate = json.loads(self.claim["fate"] or "")
        if any(step.kind in PARENT_KINDS for step in own_steps(self)):
            await wait(self, UNWINDING + "children", "children", children={"count": 0})
        not_undone = await compensate(self, self._best_payload) if fate["compensate"] else []
        if fate["ending"] == "failed":
            await call_failure_handler(self, job, ErrorInfo(**fate["error"]))
        if not not_undone:
            return Outcome("unwound", final_state=fate["ending"])
        problem = "; ".join(not_undone[:5])
        logger.error("job %s (%s) could not be undone: %s", self.id, self.handler.job.name, problem)
        error = None if fate["ending"] == "failed" else ErrorInfo("CompensationFailed", problem)
        return Outcome("unwound", error=error, final_state="compensation_failed")

    def _best_payload(self) -> object:
        """The payload, untyped or as text if it does not fit its type: a failure handler may need to save it."""
        with suppress(SerializationError):
            return self.load_payload()
        with suppress(SerializationError):
            return self.node.builder.codecs.of(Any).load(self.claim["payload"], "the payload")
        return self.claim["payload"]
