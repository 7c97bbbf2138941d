"""Steps that call a function: their attempts, retries and fallback."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from bikesched._base.errors import ErrorInfo, SerializationError, StepFailed, Suspended, UsageError, WaitTimeout
from bikesched._base.odd_exceptions import is_a, is_frozen
from bikesched._codec.annotations import is_async
from bikesched._codec.serialization import Codec
from bikesched._model.info import StepKind, StepState
from bikesched._model.observations import StepEnded
from bikesched._model.retry import Retry
from bikesched._model.shared_limits import Need
from bikesched._run.branches import this_task
from bikesched._run.context import CurrentStep, current_step, stepping
from bikesched._run.context_variables import restore
from bikesched._run.execution import Mode
from bikesched._run.in_process import process_call
from bikesched._run.mark import CUT_SHORT
from bikesched._run.outcome import Outcome, judge
from bikesched._run.output import close_attempt
from bikesched._run.permit import Permit
from bikesched._run.protocols import StepContext
from bikesched._run.retry_after import heed_retry_after
from bikesched._run.step import Call, Step
from bikesched._run.steps.admission import admit, leave_line, refuse_impossible, release
from bikesched._run.steps.keyed import is_recorded_first
from bikesched._run.steps.timed_call import TimedCall
from bikesched._run.worker_waits import wait_for_worker
from bikesched._run.workers.crossing import is_outcome_lost
from bikesched._store.steps import StepWrite
from bikesched._store.streams import Emitted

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
    abort: Callable[[str], Any] | None = None
    process: bool = False  # `fn` runs in a worker process; the step's other functions do not
    limits: list[Need] | None = None
    started: float = 0
    timed: TimedCall | None = None  # the latest call, if the step has a timeout

    async def perform(self) -> Any:
        """Return the recorded result, running the step first if it has none."""
        run, journal = self.run, self.run.journal
        step = await journal.reach(self.name, self.kind, self)
        if self.abort is not None:
            self.drop_late_abort(step)
        branches, value = run.branches, NOTHING
        while step.state in ("new", "due", "waiting"):
            if step.state == "waiting":
                await (branches.park(step.name) if self.limits is None else self._park_in_line(step))
            elif run.node.stopping or branches.leaving:
                await branches.leave(Outcome("released"))
            else:
                protected = self.compensate is not None and self.abort is None  # undoing it needs its result
                value = await branches.perform(self._attempt(step), protected)
            if run.outcome is not None:
                await run.branches.refuse()
        await journal.deliver(step)
        if step.state == "succeeded":
            return self.recorded_value(step) if value is NOTHING else value
        raise WaitTimeout(step.name) if step.state == "timed_out" else StepFailed(step.name, step.error_info)

    def drop_late_abort(self, step: Step) -> None:
        """If a deploy added `abort=` after the fallback began under the function's key, it would undo both."""
        if step.own_fallback_key is False:
            self.abort = None

    def recorded_value(self, step: Step) -> Any:
        if self.codec is None or step.result is None:
            return None
        what = f"the recorded result of step {self.name!r}"
        return self.run.journal.recall(self.codec, step.result, what, self.name)

    def call(self, step: Step) -> Awaitable[Any]:
        """One call of the function. A plan that records the step itself returns NOTHING."""
        if step.state == "new" and self.kind == "step" and is_recorded_first(self.run, self.name, self.fn, self.args):
            return self._record_and_call(step)
        return self.invoke(self.fn, self.args, "function", self.kind != "compensation", self.process)

    async def call_fallback(self, step: Step, error: ErrorInfo) -> Any:
        assert self.fallback is not None
        if step.own_fallback_key is None and self.kind == "step":
            step.own_fallback_key = False
            await self.record_due(step)  # so that a deploy which adds `abort=` does not change the fallback's key
            if self.run.outcome is not None:
                await self.run.branches.refuse()
        return await self.invoke(self.fallback, (error,), "fallback")

    def current(self, step: Step) -> CurrentStep:
        """What `current_step()` gives during the attempt."""
        return CurrentStep(self.run.id, step.name, step.attempts, step.generation)

    async def succeed(self, step: Step, value: object) -> Any:
        try:
            write, value = self.success(step, value)
        except SerializationError as error:
            await self.unstorable(step, value, error)
            self.run.journal.misuse(error)
        await self.run.journal.write(step, write, self.emitted(kept=True))
        return value if step.result == write.result else NOTHING

    def current_call(self, step: Step, call: Call) -> CurrentStep:
        """What `current_step()` gives during that call of the attempt."""
        return CurrentStep(self.run.id, step.name, step.attempts, step.key_generation(call))

    def emitted(self, kept: bool, interrupted: bool = False) -> Emitted | None:
        """Ends the attempt's emitting. Store this with the attempt's record, which then decides if its items stay."""
        current = stepping.get()
        assert current is not None
        effect = None if self.run.output is None else close_attempt(self.run, current.name, kept, interrupted)
        current._ended = True
        return effect

    def follow_with(self, call: CurrentStep) -> None:
        """Go on with another call in the same attempt. What the call before it has emitted does not count."""
        current_step()._ended = True
        stepping.set(call)

    async def unstorable(self, step: Step, value: object, error: SerializationError) -> None:
        """Called with a result that cannot be stored, before that fails the job."""

    def success(self, step: Step, value: object) -> tuple[StepWrite, Any]:
        """The write that records the value, and the value as a replay will load it."""
        text = None
        if self.codec is not None:
            text, value = self.codec.round_trip(value, f"the result of step {self.name!r}")
        return self.next_revision(step, "succeeded", text), value

    def next_revision(self, step: Step, state: StepState, result: str | None = None, **detail: Any) -> StepWrite:
        return self.run.journal.next_revision(step, state, result, time.monotonic() - self.started, detail)

    async def record_due(self, step: Step, emitted: Emitted | None = None, **detail: Any) -> None:
        """Write the step in the middle of an attempt, which does not count yet."""
        attempt = step.attempts
        write = self.next_revision(step, "due", own_fallback_key=step.own_fallback_key, **detail)
        await self.run.journal.write(step, write._replace(attempts=attempt - 1), emitted)
        step.attempts = attempt

    async def record_beginning(self, step: Step) -> None:
        """Leave a trace of the first call before it is made, in case the node dies."""
        if step.state == "new":
            await self.record_due(step)
            if self.run.outcome is not None:
                await self.run.branches.refuse()

    def invoke(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        call: Call = "function",
        may_release: bool = False,
        process: bool = False,
    ) -> Awaitable[Any]:
        """Call the step's function, fallback or compensation, within the step's timeout.

        With `may_release`, a long wait for a thread or a process releases the job.
        """
        if self.limits is not None and (permit := current_step()._permit) is not None:
            if permit.stale:
                return self._start_renewed(permit, partial(self._start, fn, args, call, may_release, process))
            permit.begin()
        return self._start(fn, args, call, may_release, process)

    async def _start_renewed(self, permit: Permit, start: Callable[[], Awaitable[Any]]) -> Any:
        await permit.begin_after_wait(current_step().name)
        return await start()

    def _start(
        self, fn: Callable[..., Any], args: tuple[Any, ...], call: Call, may_release: bool, process: bool
    ) -> Awaitable[Any]:
        mode: Mode | None = None
        if process:
            fn, args, mode = process_call(fn, args), (), "process"
        if mode is None and self.timeout is None and is_async(fn):
            return fn(*args)  # type: ignore[no-any-return]
        wait = partial(wait_for_worker, self.run, may_release)
        executor, caller = self.run.node.executor, (self.run.id, current_step().name, call)
        if self.timeout is None:
            return executor.call(fn, args, mode, caller, wait)
        self.timed = TimedCall(executor, caller, self.timeout)
        return self.timed.result(fn, args, mode, wait)

    def lost_outcome(self, error: BaseException) -> bool:
        """Whether the call ended by its timeout or with its process, and so may have had its effect."""
        return (self.timed is not None and self.timed.expired) or is_outcome_lost(error)

    async def fall_back(self, step: Step, error: ErrorInfo) -> Any:
        """The function has failed for good. Record what comes of the fallback."""
        self.follow_with(self.current_call(step, "fallback"))
        try:
            value = await self.call_fallback(step, error)
        except BaseException as exception:
            if current_step()._postponed:
                return NOTHING
            if self._interrupts(exception):
                raise
            verdict = await heed_retry_after(self.run, judge(exception, Retry(), 1, 1), step)
        else:
            await self.succeed(step, value)
            return NOTHING
        return await self._record_failure(step, verdict)

    async def undo_now(self, name: str, generation: int, value: object) -> bool:
        """Try once to compensate a result, as the step of that name. Returns whether it worked."""
        assert self.compensate is not None
        token = stepping.set(CurrentStep(self.run.id, name, 1, generation))
        try:
            await self.invoke(self.compensate, (value,))
        except Exception as failure:
            self.run.log_failure(judge(failure, Retry(), 1, 1), f"step {name!r}")
            return False
        finally:
            stepping.reset(token)
        return True

    async def record_undone(self, name: str) -> None:
        journal = self.run.journal
        record = journal.steps.setdefault(name, Step(name, "compensation", attempts=1))
        emitted = close_attempt(self.run, name, kept=True)
        await journal.write(record, journal.next_revision(record, "succeeded"), emitted)

    async def _record_and_call(self, step: Step) -> Any:
        await self.record_beginning(step)
        return await self.call(step)

    async def _park_in_line(self, step: Step) -> None:
        try:
            await self.run.branches.park(step.name)
        except asyncio.CancelledError:
            leave_line(self.run, step.name)
            raise

    async def _call_within_limits(self, step: Step, current: CurrentStep) -> Any:
        assert self.limits is not None and current._permit is not None
        interrupted = False
        try:
            refuse_impossible(self.limits)
            return await (self._call_wrapped(step, current) if self.run.step_wrappers else self.call(step))
        except asyncio.CancelledError:
            interrupted = True
            raise
        finally:
            release(self.run, current._permit, (self.run.id, current.name, "function"), self.timed, interrupted)

    async def _attempt(self, step: Step) -> Any:
        run, permit = self.run, None
        if self.limits is not None and (permit := await admit(run, step, self.limits, self.next_revision)) is None:
            return NOTHING
        self.started = time.monotonic()
        step.attempts += 1
        current = self.current(step)
        current._permit = permit
        token = stepping.set(current)
        variables, exception = copy_context(), None
        try:
            try:
                if permit is not None:
                    value = await self._call_within_limits(step, current)
                else:
                    value = await (self._call_wrapped(step, current) if run.step_wrappers else self.call(step))
            except BaseException as error:
                interrupted = self._interrupts(error) and not current_step()._postponed
                if self.kind == "step" and self.compensate is None and self.abort is None:
                    run.cut_short |= interrupted or self.lost_outcome(error)
                if interrupted:
                    self._record_interruption(step)
                    raise
                exception = error
            if (stepping.get() or current)._postponed:  # another call may have followed
                step.attempts -= 1
                return NOTHING
            if exception is not None:
                run.node.tallies[run.handler.job.name].failed_steps += 1
                value = await self._fail(step, exception)
            elif value is not NOTHING:
                value = await self.succeed(step, value)
        finally:
            restore(variables)
            stepping.reset(token)
        if run.node.observers:
            took = time.monotonic() - self.started
            run.node.observers.tell(
                StepEnded(run.id, run.handler.job.name, step.name, step.kind, current.attempt, took, exception)
            )
        return value

    def _record_interruption(self, step: Step) -> None:
        """If the handler cancelled the attempt, or returned without waiting for it, what it has emitted stays."""
        journal, outcome = self.run.journal, self.run.outcome
        by_handler = outcome is None or outcome.kind == "succeeded"
        emitted = self.emitted(kept=by_handler, interrupted=True)
        if by_handler:
            # An unknown call of the fallback needs the function's error, to be made again.
            error = step.error_info if step.error and "fallback" in step.unknown_calls else CUT_SHORT
            write = self.next_revision(step, "due", error=error)
            journal.write_late(step, write._replace(attempts=step.attempts - 1), emitted)
        else:
            journal.record_cut_short(step, emitted)

    async def _call_wrapped(self, step: Step, current: CurrentStep) -> Any:
        frozen = None
        try:
            with ExitStack() as stack:
                for wrapper in self.run.step_wrappers:
                    stack.enter_context(wrapper(current))
                try:
                    return await self.call(step)
                except BaseException as error:
                    frozen = error if is_frozen(error) else None
                    raise
        except BaseException:
            if frozen is None:
                raise
        if frozen is not None:
            raise frozen
        raise UsageError(f"a wrapper swallowed the exception of step {self.name!r}, which therefore has no result")

    async def _fail(self, step: Step, exception: BaseException) -> Any:
        run = self.run
        retry = self.retry or run.handler.job.retry
        verdict = judge(exception, retry, step.attempts, retry.attempts if self.retry else run.max_attempts)
        verdict = await heed_retry_after(run, verdict, step)
        fails_the_job = run.outcome is not None and run.outcome.exception is exception
        if verdict.kind == "failed" and self.fallback is not None and not fails_the_job:
            assert verdict.error is not None
            return await self.fall_back(step, verdict.error)
        return await self._record_failure(step, verdict)

    async def _record_failure(self, step: Step, verdict: Outcome) -> Any:
        state: StepState = "failed" if verdict.kind == "failed" else "waiting"
        if verdict.kind != "postponed":
            self.run.log_failure(verdict, f"step {step.name!r}, attempt {step.attempts}")
        # Version 1 left `compensable` NULL on every failure. False tells bikesched_unknown_calls not to guess.
        write = self.next_revision(step, state, error=verdict.error, pause=verdict.delay, compensable=False)
        await self.run.journal.write(step, write, self.emitted(kept=False))
        return NOTHING

    def _interrupts(self, error: BaseException) -> bool:
        """Whether the function was stopped from outside, which is no failure of its own."""
        cancelled = this_task().cancelling() > 0
        if self.run.outcome is not None:  # some libraries turn a cancellation into an error of their own
            return cancelled or is_a(error, (asyncio.CancelledError, Suspended))
        return cancelled and not is_a(error, Exception)
