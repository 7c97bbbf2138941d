"""Calling a handler or a failure handler that is a plain `def`. To its own code, it is the job's only step."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from bikesched._base.errors import ErrorInfo
from bikesched._run.abandon import GRACE
from bikesched._run.blocking_job import BlockingJob
from bikesched._run.context import CurrentStep, stepping
from bikesched._run.in_process import call_handler, process_call
from bikesched._run.job import Job
from bikesched._run.output import HANDLER_STEP
from bikesched._run.protocols import JobContext
from bikesched._run.steps.timed_call import TimedCall
from bikesched._run.worker_waits import wait_for_worker
from bikesched._run.workers.threads import Caller


def handler_caller(run: JobContext) -> Caller:
    return run.id, HANDLER_STEP, "function"


async def call_blocking_handler(run: JobContext, job: Job[Any]) -> object:
    handler, caller = run.handler, handler_caller(run)
    if run.number > 1 and (mark := run.journal.past) is not None and (mark.holds or not run.journal.writes):
        return None  # An async version has done steps, which this one would repeat. Returning here holds the job.
    step = CurrentStep(run.id, HANDLER_STEP, run.claim["attempt"], run.claim.get("key_generation") or 0)
    token = stepping.set(step)
    try:
        run.job, wait = BlockingJob(job), partial(wait_for_worker, run, True)
        if handler.mode == "process":
            fn = process_call(call_handler, (handler.fn, job.payload))
            return await run.node.executor.call(fn, (), "process", caller, wait)
        return await run.node.executor.call(handler.fn, (run.job,), "thread", caller, wait)
    finally:
        stepping.reset(token)
        if run.outcome is not None and run.node.executor.threads.has(caller):
            _report_after_thread(run, caller)
        elif step._postponed:
            await _leave(run)


async def call_blocking_failure_handler(
    run: JobContext, fn: Callable[..., object], job: Job[Any], error: ErrorInfo, attempt: int
) -> None:
    step = CurrentStep(run.id, job._prefix.removesuffix(":"), attempt, 0)
    executor, caller = run.node.executor, (run.id, step.name, "function")
    run.job = BlockingJob(job)
    args, wait = (run.job, error), partial(wait_for_worker, run, False)
    token = stepping.set(step)
    try:
        if run.run_timeout is None:
            await executor.call(fn, args, "thread", caller, wait)
        else:
            await TimedCall(executor, caller, run.run_timeout).result(fn, args, "thread", wait)
    finally:
        stepping.reset(token)
        if step._postponed:
            await _leave(run)


async def _leave(run: JobContext) -> None:
    assert run.branches.leaving is not None
    await run.branches.leave(run.branches.leaving)


def _report_after_thread(run: JobContext, caller: Caller) -> None:
    """The run is over, but its thread goes on. Give that the time to end that a cancelled handler has."""

    async def wait() -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE):
                await run.node.executor.threads.ended(caller)

    if run.countdown is not None:
        run.countdown.cancel()
    run.branches.protect(wait())
