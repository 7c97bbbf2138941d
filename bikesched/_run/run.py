"""One run of one job: from its claim to the outcome that the node stores.

A run is *sealed* when its outcome is decided, by the handler's end or from outside. The first seal counts, and
nothing that the handler does afterwards changes it. The outcome is reported once the handler and its steps have
wound down, or have been given up on.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from uuid import UUID

from bikesched._base.errors import SerializationError, Suspended, UsageError
from bikesched._codec.keyring import ENCRYPTED
from bikesched._run.abandon import GRACE, abandon_task
from bikesched._run.abandoned_threads import waits_for_threads
from bikesched._run.blocking_handlers import call_blocking_handler, handler_caller
from bikesched._run.branches import Branches
from bikesched._run.context import CurrentStep, StepWrapper, running
from bikesched._run.countdown import Countdown
from bikesched._run.handler import Handler
from bikesched._run.job import Job
from bikesched._run.journal import Journal
from bikesched._run.mark import Mark
from bikesched._run.missing_keys import key_missing_for_claim
from bikesched._run.node_context import NodeContext
from bikesched._run.outcome import Outcome, judge, permanent
from bikesched._run.output import Output
from bikesched._run.outside_steps import JOINED_TIMEOUT, OutsideSteps
from bikesched._run.retry_after import heed_retry_after, retry_afters
from bikesched._store.dispatch import ClaimedJob

logger = logging.getLogger("bikesched")

_PAUSES = ("suspended", "postponed", "released", "held", "restarted")


class Run:
    # Slots are faster, and one of these is made for every job and read at every step.
    __slots__ = (
        "_branches",
        "_grace",
        "_journal",
        "_outside_steps",
        "_report",
        "awaited_thread",
        "awaiting_workers",
        "claim",
        "claimed",
        "countdown",
        "cut_short",
        "forced",
        "handler",
        "handler_step",
        "id",
        "job",
        "node",
        "number",
        "outcome",
        "output",
        "queue",
        "reported",
        "started",
        "step_wrappers",
        "task",
        "took",
        "unwinding",
    )

    def __init__(
        self, node: NodeContext, handler: Handler, claim: ClaimedJob, queue: str, report: Callable[[Run], None]
    ) -> None:
        self.node = node
        self.handler = handler
        self.claim = claim
        self.queue = queue
        self.id: UUID = claim["id"]
        self.number: int = claim["run"]  # the fence: a write counts only if it names the job's latest run
        self.claimed = time.monotonic()
        self.started: float | None = None  # set once it has a slot
        self.took = 0.0
        self.outcome: Outcome | None = None
        self.task: asyncio.Task[None] | None = None  # the handler's, while it runs
        self.reported = False
        self.unwinding = claim["fate"] is not None  # this run undoes steps, and does not go on with the handler
        self.cut_short = False  # a step that cannot be undone was stopped in mid-call, and may have had its effect
        self.step_wrappers: tuple[StepWrapper, ...] = ()
        self.countdown: Countdown | None = None  # to its run_timeout
        self.awaiting_workers = 0  # how many of its functions wait for a thread or a process
        self.awaited_thread: asyncio.Future[object] | None = None  # once only a thread keeps it from being reported
        self.forced = False  # the job was cancelled with compensate=False
        self.job: object = None
        self.output: Output | None = None  # once it has emitted
        self.handler_step: CurrentStep | None = None  # once its handler has called current_step()
        self._report = report
        self._branches: Branches | None = None
        self._journal: Journal | None = None
        self._outside_steps: OutsideSteps | None = None
        self._grace: asyncio.TimerHandle | None = None

    @property
    def branches(self) -> Branches:
        if self._branches is None:
            self._branches = Branches(self)
        return self._branches

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            self._journal = Journal(self)
        return self._journal

    @property
    def writes(self) -> bool:
        """False in a replay that only looks at the job."""
        return self._journal is None or self._journal.writes

    @property
    def has_no_steps(self) -> bool:
        """Whether its handler is running, and has called none so far."""
        return self.job is not None and not self.unwinding and (self._journal is None or not self._journal.reached)

    @property
    def max_attempts(self) -> int:
        return self.claim["max_attempts"] or self.handler.job.retry.attempts

    @property
    def run_timeout(self) -> float | None:
        return self.claim["run_timeout"] or self.handler.job.run_timeout

    async def main(self) -> None:
        """The body of the job's task. It raises nothing."""
        running.set(self)
        if self.outcome is not None:  # interrupted before it began
            return
        self.task, self.started = asyncio.current_task(), time.monotonic()
        try:
            if self.number > 1:
                await self.journal.load()
            if (self.number > 1 or self.claim["payload"].startswith(ENCRYPTED)) and (key := self._missing_key()):
                outcome = Outcome("released", missing_key=key, unstarted=True)
            else:
                outcome = await self.execute()
        except BaseException as error:
            outcome = self.outcome or self.failure(error)
        self.task = None
        mark = None if self._journal is None else self._journal.mark
        if mark and mark.holds and mark.ending and outcome.kind in ("succeeded", "failed") and self.outcome is None:
            outcome = self._held(mark)
        self.seal(outcome)

    async def execute(self) -> Outcome:
        handler, node = self.handler, self.node
        if timeout := self.run_timeout:
            self.countdown = Countdown(timeout, self._time_out)
        job = self.job = Job(self, self.load_payload())
        try:
            if node.middleware:
                value = await self.through_middleware(job, self.call_handler)
            else:
                value = await self.call_handler(job)
        except Exception as error:
            if self.outcome is not None or not self.writes or not retry_afters(error):
                raise
            return await heed_retry_after(self, self.failure(error))
        if self.output is not None:
            await self.output.flush()
        try:
            return Outcome("succeeded", node.builder.dumper(handler.result_type)(value, "the job's result"))
        except SerializationError as error:
            raise permanent(error) from None

    def call_handler(self, job: Job[Any]) -> Awaitable[object]:
        handler = self.handler.fn(job) if self.handler.mode == "loop" else call_blocking_handler(self, job)
        return handler if self._journal is None or (mark := self._journal.past) is None else mark.follow(handler)

    def load_payload(self) -> Any:
        try:
            codec, text = self.node.builder.codecs.of(self.handler.payload_type), self.claim["payload"]
            payload = codec.load(text, "the payload")
            if codec.loads_differently(text, payload):  # asked here too, so that a plain job needs no journal
                return self.journal.with_fixed_defaults(payload, codec, text, "the payload")
            return payload
        except SerializationError as error:
            raise permanent(error) from None

    def through_middleware(self, job: Job[Any], fn: Callable[[Any], Awaitable[object]]) -> Awaitable[object]:
        async def innermost() -> object:
            try:
                return await fn(job)
            finally:
                # The handler's own tasks may have wrapped or replaced `Suspended`. Middleware gets it plain.
                if self.outcome is not None and self.outcome.kind in _PAUSES:
                    raise Suspended from None

        call_next: Callable[[], Awaitable[object]] = innermost
        for middleware in reversed(self.node.middleware):
            call_next = partial(middleware, job, call_next)
        return call_next()

    def failure(self, error: BaseException) -> Outcome:
        """The outcome for an exception that the handler raised."""
        return judge(error, self.handler.job.retry, self.claim["attempt"], self.max_attempts)

    def fail_now(self, error: Exception) -> None:
        """Fail the job for a mistake that no retry would mend, even if the handler catches the error."""
        self.seal(self.failure(error))

    def when_quiet(self, awaiting: list[str]) -> None:
        """Called when no branch can go on until one of these steps is settled."""
        mark = self.journal.past
        if self._may_yet_go_on(mark):
            self.branches.check_later()
        elif mark is None or (awaiting and mark.withholding):  # only a step with catch_up=True is awaited then
            self.seal(Outcome("suspended", awaiting=awaiting))
        elif not mark.release():
            self.seal(self._held(mark) if mark.holds else Outcome("suspended", awaiting=awaiting))

    def next_mark(self) -> dict[str, object]:
        """What to store of the mark, together with the outcome."""
        if self._journal is None or self.outcome is None:
            return {}
        return self._journal.next_mark(self.outcome, self._outside_steps is None or not self._outside_steps.stragglers)

    def check_waits(self, names: list[str]) -> None:
        """Resume those of these parked waits that were settled while other branches kept the run busy."""
        self.journal.check(names)

    def cancel(self, reason: str | None = None) -> None:
        self.seal(Outcome("cancelled", reason=reason))
        if self._branches is not None and (self._branches.protects or self.awaited_thread is not None):
            self.stop_unless_compensating()

    def stop_unless_compensating(self) -> None:
        """Stop every step if the job was cancelled with `compensate=False`. Each poll repeats the cancel, and this."""

        def decide(compensates: asyncio.Future[bool]) -> None:
            if not compensates.cancelled() and compensates.exception() is None and not compensates.result():
                self.forced = True
                self.hand_back()

        self.node.steps.compensates(self.id).add_done_callback(decide)

    def hand_back(self) -> None:
        """Stop at once: the job may soon run elsewhere."""
        self._stop(Outcome("released"))

    def _stop(self, outcome: Outcome) -> None:
        """Seal the run, and also interrupt the steps that a cancel would let finish."""
        self.seal(outcome)
        if self._branches is not None:
            self._branches.unprotect()
            self.wind_down()

    def seal(self, outcome: Outcome) -> None:
        """Decide the outcome, unless it is decided already, and interrupt the handler."""
        if self.outcome is None:
            self.outcome = outcome
            if self._branches is not None:
                self._branches.interrupt(signal=outcome.kind in _PAUSES)
            elif self.task is not None and self.task is not asyncio.current_task():
                self.task.cancel()
        self.wind_down()

    def wind_down(self) -> None:
        """Report the outcome if no task or write of the run is left. Called whenever one ends."""
        if self.outcome is None or self.reported:
            return
        branches = self._branches
        if self.task is not None or (branches is not None and branches.interruptible):
            if self._grace is None:
                self._grace = asyncio.get_running_loop().call_later(GRACE, self.abandon)
        elif branches is None or not (
            branches.busy
            or self.puts_off_success()
            or (self.node.executor.threads.abandoned and waits_for_threads(self))
        ):
            self.reported, self.took = True, self._running_for()
            if self._grace is not None:
                self._grace.cancel()
            if self.countdown is not None:  # it has run on, to bound the steps that were left to finish
                self.countdown.cancel()
            self._report(self)

    def puts_off_success(self) -> bool:
        """Asked once a run with steps has wound down. If true, a write has begun, and its end asks again."""
        return False

    def abandon(self) -> None:
        """Give up on the tasks that ignore their cancellation. They are fenced: nothing that they do is recorded."""
        self._grace = None
        tasks = self.branches.forget_interruptible() | ({self.task} if self.task else set())
        self.task = None
        for task in tasks:
            abandon_task(task, f"job {self.id} ({self.handler.job.name})")
        self.wind_down()

    def let_go(self) -> None:
        """Break the reference cycles once the outcome is stored, which spares the garbage collector."""
        self._branches = self._journal = self.job = self.output = self.handler_step = None

    def let_go_if_unneeded(self) -> None:
        """Storing a success needs no steps, and the fewer objects wait for a commit, the rarer garbage collections are.

        A branch that the end has cancelled may still use the journal.
        """
        assert self.outcome is not None
        if self.outcome.kind == "succeeded" and (self._branches is None or not self._branches.count):
            self.let_go()

    def extend_timeout(self, seconds: float) -> None:
        if self.countdown is not None and self.outcome is None:
            self.countdown.extend(seconds)

    def log_failure(self, verdict: Outcome, what: str) -> None:
        assert verdict.error is not None
        subject = f"job {self.id} ({self.handler.job.name}), {what},"
        texts = self.node.builder.codecs.texts
        error = texts.logged(verdict.error)
        if verdict.kind == "retrying":
            logger.warning("%s failed and is retried in %.3g s: %s", subject, verdict.delay, error)
        else:
            logger.error(
                "%s failed for good: %s\n%s", subject, error, texts.logged_trace(verdict.error, verdict.exception)
            )

    def _missing_key(self) -> str | None:
        key = key_missing_for_claim(self.node.builder.codecs, self.claim)
        return key or (None if self._journal is None else self._journal.missing_key)

    def _may_yet_go_on(self, mark: Mark | None) -> bool:
        """Whether a task awaits something other than a step, after which it may call `job.*`."""
        outside = self._outside_steps = self._outside_steps or OutsideSteps()
        progress = len(self.journal.reached)
        if mark is not None and mark.awaits_timeout and outside.quiet_for(progress) < JOINED_TIMEOUT:
            return True
        try:
            return self.task is not None and outside.keep_awake(self.task, self.branches.parked_tasks, progress)
        except UsageError as error:
            self.fail_now(permanent(error))
            return False

    def _held(self, mark: Mark) -> Outcome:
        journal = self.journal
        waits = [name for name in mark.steps if journal.steps[name].state == "waiting"]
        return journal.hold(mark.divergence(), waits)

    def _time_out(self) -> None:
        # A thread cannot be stopped, so its result is worth waiting for.
        if self.run_timeout and self.node.executor.threads.is_running(handler_caller(self)):
            self.countdown = Countdown(self.run_timeout, self._expire)
        else:
            self._expire()

    def _expire(self) -> None:
        self._stop(self.failure(TimeoutError(f"the run passed its run_timeout after {self._running_for():.1f} s")))

    def _running_for(self) -> float:
        return 0 if self.started is None else time.monotonic() - self.started
