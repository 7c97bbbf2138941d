"""Calling the failure handler of a job that has failed for good."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from bikesched._base.errors import ErrorInfo
from bikesched._model.info import StepState
from bikesched._run.blocking_handlers import call_blocking_failure_handler
from bikesched._run.execution import handler_mode
from bikesched._run.job import Job
from bikesched._run.job.steps import PlanT
from bikesched._run.outcome import judge
from bikesched._run.output import close_attempt
from bikesched._run.protocols import JobContext
from bikesched._run.retry_after import heed_retry_after
from bikesched._run.step import UNWINDING
from bikesched._run.unwind.retries import with_least_attempts

ON_FAILURE = UNWINDING + "on-failure"


class _FailedJob(Job[Any]):
    """What a failure handler is given. Its steps have the failure handler's retry policy by default."""

    __slots__ = ()

    def _plan(self, plan_class: type[PlanT], *args: Any, **options: Any) -> PlanT:
        plan = super()._plan(plan_class, *args, **options)
        plan.retry = plan.retry or with_least_attempts(self._run)
        return plan


def failed_job(run: JobContext, payload: object) -> Job[Any]:
    # After a manual retry the failure handler's steps have new names, and so new keys and children of their own.
    past = sum(step.kind == "failure_handler" and step.name != ON_FAILURE for step in run.journal.steps.values())
    return _FailedJob(run, payload, f"{ON_FAILURE}-{past + 1}:" if past else f"{ON_FAILURE}:")


async def call_failure_handler(run: JobContext, job: Job[Any], error: ErrorInfo) -> None:
    """Record and retry it as a step. It does not use `Plan`, because it may have steps and waits of its own."""
    if (fn := run.node.failure_handler(run.handler.job.name)) is None:
        return
    journal, retry = run.journal, with_least_attempts(run)
    step = await journal.reach(ON_FAILURE, "failure_handler")
    while step.state not in ("succeeded", "failed"):
        if step.state == "waiting":
            await run.branches.park(step.name)
            continue
        started = time.monotonic()
        journal.reached.clear()
        step.attempts += 1
        try:
            if handler_mode(fn) == "loop":
                async with asyncio.timeout(run.run_timeout):
                    await fn(job, error)
            else:
                await call_blocking_failure_handler(run, fn, job, error, step.attempts)
            write = journal.next_revision(step, "succeeded", None, time.monotonic() - started)
        except BaseException as exception:
            if run.outcome is not None:
                raise
            verdict = await heed_retry_after(run, judge(exception, retry, step.attempts, retry.attempts), step)
            if verdict.kind != "postponed":
                run.log_failure(verdict, f"the failure handler, attempt {step.attempts}")
            state: StepState = "failed" if verdict.kind == "failed" else "waiting"
            detail: dict[str, object] = {"error": verdict.error, "pause": verdict.delay}
            write = journal.next_revision(step, state, None, time.monotonic() - started, detail)
        emitted = close_attempt(run, job._prefix.removesuffix(":"), kept=write.state == "succeeded")
        await journal.write(step, write, emitted)  # a plain `def` may have emitted, as the step of that name
        if run.outcome is not None:
            await run.branches.refuse()
