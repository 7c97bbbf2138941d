"""The run of a job that has failed for good or been cancelled: children, compensations, the failure handler."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bikesched._base.errors import ErrorInfo, PermanentError, SerializationError, StepFailed
from bikesched._model.info import StepState
from bikesched._model.retry import Retry
from bikesched._run.compensable import cut_short
from bikesched._run.job import Job
from bikesched._run.job.steps import PlanT
from bikesched._run.journal import UNDO, UNWINDING, Step
from bikesched._run.outcome import Outcome, judge
from bikesched._run.replay import Search, find_plans
from bikesched._run.run import Run
from bikesched._run.steps import Plan
from bikesched._run.waits import wait

logger = logging.getLogger("bikesched")

ON_FAILURE = UNWINDING + "on-failure"
LEAST_ATTEMPTS = 3  # work that must not be retried may still need several tries to undo or report


class Unwinding(Run):
    """Each part is a recorded step, so it goes on from where it was after a crash or a pause between retries."""

    unwinding = True

    async def execute(self) -> Outcome:
        # After a manual retry the failure handler's steps have new names, and so new keys and children of their own.
        past = sum(step.kind == "failure_handler" and step.name != ON_FAILURE for step in self.journal.steps.values())
        job = _FailedJob(self, self._best_payload(), f"{ON_FAILURE}-{past + 1}:" if past else f"{ON_FAILURE}:")
        outcome: Outcome | None = None

        async def unwind(job: Job[Any]) -> None:
            nonlocal outcome
            outcome = await self._unwind(job)

        # Middleware may set up what compensations need. But it cannot skip them, and may be what failed the job.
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
        """It has failed already. The error fails the compensation or the failure handler that it is raised in."""

    def cancel(self, reason: str | None = None) -> None:
        """Undoing is never interrupted."""

    async def _unwind(self, job: Job[Any]) -> Outcome:
        fate = json.loads(self.claim["fate"])
        if any(step.kind in ("call", "spawn", "map") for step in self._own_steps()):
            await wait(self, UNWINDING + "children", "children", children={"count": 0})
        crashed = fate["ending"] == "failed" and fate["error"]["type"] == "ProcessCrashed"
        not_undone = await self._compensate(crashed) if fate["compensate"] else []
        if fate["ending"] == "failed":
            await self._call_failure_handler(job, ErrorInfo(**fate["error"]))
        if not not_undone:
            return Outcome("unwound", final_state=fate["ending"])
        problem = "; ".join(f"step {step.name.removeprefix(UNDO)!r}: {step.error_info}" for step in not_undone[:5])
        logger.error("job %s (%s) could not be undone: %s", self.id, self.handler.job.name, problem)
        error = None if fate["ending"] == "failed" else ErrorInfo("CompensationFailed", problem)
        return Outcome("unwound", error=error, final_state="compensation_failed")

    async def _finish_steps_cut_short(self) -> None:
        """They may have had their effect. One more attempt, under the same key, gives the result to undo it with."""
        names = [step.name for step in self._own_steps() if cut_short(step)]
        async with self._search(names) as search:
            for plan in search.found.values():
                if plan.compensate is not None:
                    with suppress(StepFailed, SerializationError):
                        await replace(plan, run=self, retry=Retry(attempts=1), fallback=None).perform()

    async def _compensate(self, crashed: bool) -> list[Step]:
        """Returns the compensations that failed for good."""
        if not crashed:  # or that attempt would kill another process
            await self._finish_steps_cut_short()
        own = self._own_steps()
        no_return = max((step.sequence for step in own if step.kind == "no_return"), default=0)
        owed = [step for step in own if step.compensable and step.sequence > no_return]
        owed = sorted((step for step in owed if not (crashed and cut_short(step))), key=lambda step: -step.sequence)
        undos = [self.journal.steps.setdefault(UNDO + s.name, Step(UNDO + s.name, "compensation")) for s in owed]
        pending = [(s, undo) for s, undo in zip(owed, undos, strict=True) if undo.state not in ("succeeded", "failed")]
        async with self._search([step.name for step, _ in pending]) as search:
            for step, undo in pending:
                undo.generation = step.generation  # a step that is done anew is undone under a new key
                with suppress(StepFailed):
                    await self._compensation(step, search).perform()
        return [undo for undo in undos if undo.state == "failed"]

    def _own_steps(self) -> list[Step]:
        return [step for step in self.journal.steps.values() if not step.name.startswith(UNWINDING)]

    def _search(self, names: list[str]) -> AbstractAsyncContextManager[Search]:
        return find_plans(self, self._best_payload, set(names))

    def _compensation(self, step: Step, search: Search) -> Plan:
        undo = partial(Plan, self, UNDO + step.name, "compensation", codec=None)
        plan = search.found.get(step.name)
        if step.state == "failed":
            return undo(_refuse, ("its result could not be stored, and undoing it on the spot failed",))
        if plan is None or plan.compensate is None or plan.codec is None:
            cause = f"; {search.obstacle}" if search.obstacle and plan is None else ""
            return undo(_refuse, (f"the handler no longer reaches it with compensate={cause}",))
        if step.state != "succeeded":
            return undo(_refuse, ("it was cut short, and may have had its effect",))
        try:
            result = plan.codec.load(step.result or "", "its recorded result")
        except SerializationError as error:
            return undo(_refuse, (str(error),))
        timeout = plan.timeout or self.run_timeout
        return undo(plan.compensate, (result,), retry=_with_least_attempts(self, plan.retry), timeout=timeout)

    async def _call_failure_handler(self, job: Job[Any], error: ErrorInfo) -> None:
        """Not a step in the usual way, because it may have steps and waits of its own."""
        if (fn := self.node.failure_handler(self.handler.job.name)) is None:
            return
        journal, retry = self.journal, _with_least_attempts(self)
        step = await journal.reach(ON_FAILURE, "failure_handler")
        while step.state not in ("succeeded", "failed"):
            if step.state == "waiting":
                await self.branches.park(step.name)
                continue
            started = time.monotonic()
            journal.reached.clear()
            step.attempts += 1
            try:
                async with asyncio.timeout(self.run_timeout):
                    await fn(job, error)
                draft = journal.draft(step, "succeeded", None, time.monotonic() - started)
            except BaseException as exception:
                if self.outcome is not None:
                    raise
                verdict = judge(exception, retry, step.attempts, retry.attempts)
                self.log_failure(verdict, f"the failure handler, attempt {step.attempts}")
                state: StepState = "failed" if verdict.kind == "failed" else "waiting"
                detail: dict[str, object] = {"error": verdict.error, "pause": verdict.delay}
                draft = journal.draft(step, state, None, time.monotonic() - started, detail)
            await journal.write(step, draft)
            if self.outcome is not None:
                await self.branches.refuse()

    def _best_payload(self) -> object:
        """A payload that does not fit its type may be why the job failed, and a dead-letter table still wants it."""
        with suppress(SerializationError):
            return self.load_payload()
        with suppress(SerializationError):
            return self.node.builder.codecs.of(Any).load(self.claim["payload"], "the payload")
        return self.claim["payload"]


class _FailedJob(Job[Any]):
    """What a failure handler is given. Its steps are retried as it is, unless they have a policy of their own."""

    __slots__ = ()

    def _plan(self, plan_class: type[PlanT], *args: Any, **options: Any) -> PlanT:
        plan = super()._plan(plan_class, *args, **options)
        plan.retry = plan.retry or _with_least_attempts(self._run)
        return plan


def _with_least_attempts(run: Run, retry: Retry | None = None) -> Retry:
    retry = retry or replace(run.handler.job.retry, attempts=run.max_attempts)
    return replace(retry, attempts=max(retry.attempts, LEAST_ATTEMPTS))


async def _refuse(reason: str) -> None:
    raise PermanentError(reason)
