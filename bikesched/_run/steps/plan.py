"""Steps that call a function: their attempts, retries and fallback."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from bikesched._base.errors import ErrorInfo, SerializationError, StepFailed, Suspended, UsageError, WaitTimeout
from bikesched._codec.serialization import Codec
from bikesched._model.info import StepKind, StepState
from bikesched._model.observations import StepEnded
from bikesched._model.retry import Retry
from bikesched._run.branches import this_task
from bikesched._run.context import CurrentStep, current_step, stepping
from bikesched._run.outcome import Outcome, judge
from bikesched._run.protocols import StepContext
from bikesched._run.step import UNDO, Step
from bikesched._store.steps import StepWrite

NOTHING: Any = object()  # returned by an attempt whose outcome must be read from the step's record


@dataclass(slots=True)
class Plan:
    """A step's function and options. Subclasses change how an attempt is called or recorded."""

    run: StepContext
    name: str
    kind: StepKind
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    codec: Codec | None  # None: the result is not kept
    retry: Retry | None = None  # None: the job's
    timeout: float | None = None
    compensate: Callable[[Any], Any] | None = None
    fallback: Callable[[Any], Any] | None = None
    started: float = 0

    async def perform(self) -> Any:
        """Return the recorded result, running the step first if it has none."""
        run = self.run
        step = await run.journal.reach(self.name, self.kind, self)
        value = NOTHING
        while step.state in ("new", "due", "waiting"):
            if step.state == "waiting":
                await run.branches.park(step.name)
            elif run.node.stopping or run.branches.leaving:
                await run.branches.leave(Outcome("released"))
            else:
                value = await run.branches.perform(self._attempt(step), protected=self.compensate is not None)
            if run.outcome is not None:
                await run.branches.refuse()
        await run.journal.deliver(step)
        if step.state == "succeeded":
            return self.recorded_value(step) if value is NOTHING else value
        raise WaitTimeout(step.name) if step.state == "timed_out" else StepFailed(step.name, step.error_info)

    def recorded_value(self, step: Step) -> Any:
        if self.codec is None or step.result is None:
            return None
        return self.run.journal.recall(self.codec, step.result, f"the recorded result of step {self.name!r}")

    def call(self, step: Step) -> Awaitable[Any]:
        """One call of the function. A plan that records the step itself returns NOTHING."""
        return self.invoke(self.fn, self.args)

    async def succeed(self, step: Step, value: object) -> Any:
        try:
            write, value = self.success(step, value)
        except SerializationError as error:
            await self._undo_unrecorded(step, value, error)
            self.run.journal.misuse(error)
        await self.run.journal.write(step, write)
        return value if step.result == write.result else NOTHING

    def success(self, step: Step, value: object) -> tuple[StepWrite, Any]:
        """The write that records the value, and the value as a replay will load it."""
        text = None
        if self.codec is not None:
            text, value = self.codec.round_trip(value, f"the result of step {self.name!r}")
        if self.compensate is None:
            return self.next_revision(step, "succeeded", text), value
        return self.next_revision(step, "succeeded", text, compensable=True), value

    def next_revision(self, step: Step, state: StepState, result: str | None = None, **detail: Any) -> StepWrite:
        return self.run.journal.next_revision(step, state, result, time.monotonic() - self.started, detail)

    def invoke(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Awaitable[Any]:
        """Call the step's function, fallback or compensation, within the step's timeout."""
        return self.run.node.executor.call(fn, args) if self.timeout is None else self._invoke_in_time(fn, args)

    async def _invoke_in_time(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                return await self.run.node.executor.call(fn, args)
        except TimeoutError as error:
            if limit.expired():
                error.args = (f"step {self.name!r} passed its timeout of {self.timeout:g} s",)
            raise

    async def _attempt(self, step: Step) -> Any:
        run = self.run
        self.started = time.monotonic()
        step.attempts += 1
        current = CurrentStep(run.id, step.name, step.attempts, step.generation)
        token = stepping.set(current)
        exception = None
        try:
            try:
                value = await (self._call_wrapped(step, current) if run.step_wrappers else self.call(step))
            except BaseException as error:
                if self._interrupts(error) and not current._postponed:
                    raise
                exception = error
            if current._postponed:
                step.attempts -= 1
                return NOTHING
            if exception is not None:
                value = await self._fail(step, exception)
            elif value is not NOTHING:
                value = await self.succeed(step, value)
        finally:
            stepping.reset(token)
        if run.node.observers:
            took = time.monotonic() - self.started
            run.node.observers.tell(
                StepEnded(run.id, run.handler.job.name, step.name, step.kind, current.attempt, took, exception)
            )
        return value

    async def _call_wrapped(self, step: Step, current: CurrentStep) -> Any:
        with ExitStack() as stack:
            for wrapper in self.run.step_wrappers:
                stack.enter_context(wrapper(current))
            return await self.call(step)
        raise UsageError(f"a wrapper swallowed the exception of step {self.name!r}, which therefore has no result")

    async def _undo_unrecorded(self, step: Step, value: object, error: SerializationError) -> None:
        """Compensate now, since the result cannot be stored for a later run. Record whether that worked."""
        if self.compensate is None:
            return
        undone = True
        token = stepping.set(CurrentStep(self.run.id, UNDO + step.name, 1, step.generation))
        try:
            await self.invoke(self.compensate, (value,))
        except Exception as failure:
            undone = False
            self.run.log_failure(judge(failure, Retry(), 1, 1), f"the compensation of step {step.name!r}")
        finally:
            stepping.reset(token)
        write = self.next_revision(step, "failed", error=ErrorInfo.of(error), compensable=None if undone else True)
        await self.run.journal.write(step, write)

    async def _fail(self, step: Step, exception: BaseException) -> Any:
        run = self.run
        retry = self.retry or run.handler.job.retry
        verdict = judge(exception, retry, step.attempts, retry.attempts if self.retry else run.max_attempts)
        fails_the_job = run.outcome is not None and run.outcome.exception is exception
        if verdict.kind == "failed" and self.fallback is not None and not fails_the_job:
            try:
                value = await self.invoke(self.fallback, (verdict.error,))
            except BaseException as error:
                if current_step()._postponed:
                    return NOTHING
                if self._interrupts(error):
                    raise
                verdict = judge(error, retry, 1, 1)
            else:
                return await self.succeed(step, value)
        state: StepState = "failed" if verdict.kind == "failed" else "waiting"
        run.log_failure(verdict, f"step {step.name!r}, attempt {step.attempts}")
        await run.journal.write(step, self.next_revision(step, state, error=verdict.error, pause=verdict.delay))
        return NOTHING

    def _interrupts(self, error: BaseException) -> bool:
        """Whether the function was stopped from outside, which is no failure of its own."""
        cancelled = this_task().cancelling() > 0
        if self.run.outcome is not None:  # some libraries turn a cancellation into an error of their own
            return cancelled or isinstance(error, asyncio.CancelledError | Suspended)
        return cancelled and not isinstance(error, Exception)
