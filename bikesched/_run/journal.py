"""Follows a handler through its steps, and decides at each whether it is replayed, runs, or holds the job."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from hashlib import sha256
from typing import Any, NoReturn, Protocol

from bikesched._base.errors import BikeschedError, SerializationError, UsageError
from bikesched._codec.serialization import Codec
from bikesched._model.info import StepKind
from bikesched._model.shared_limits import may_recur
from bikesched._run.completion_order import CompletionOrder
from bikesched._run.context import stepping
from bikesched._run.ended_by import AfterFailures
from bikesched._run.fingerprint import fingerprint
from bikesched._run.mark import CUT_SHORT, WAYS_OUT, Mark
from bikesched._run.next_mark import next_mark, next_risks
from bikesched._run.outcome import Outcome, permanent
from bikesched._run.records import JournalOwner, StepRecords
from bikesched._run.renames import Renames
from bikesched._run.step import RESERVED, UNWINDING, Step
from bikesched._store.marks import pin_mark
from bikesched._store.steps import WriteResult
from bikesched._store.streams import Emitted

MAX_STEPS = 25_000


class StepHook(Protocol):
    """Follows a handler through its steps, and may delay or end the run at each."""

    def called(self, name: str, inputs: Mapping[str, object]) -> None:
        """A `job.*` method was called for this step. `inputs` are the arguments that a replay should repeat.

        Durations are left out: a deadline is fixed when first reached, so a replay may compute another.
        """

    async def before(self, name: str) -> None:
        """The step is about to be looked up. This is also called for bikesched's own steps."""

    async def after(self, name: str) -> None:
        """The step is settled, and the handler is about to get its outcome."""


class Journal(StepRecords):
    writes = True  # False in a replay that only looks at the job

    def __init__(self, run: JournalOwner) -> None:
        super().__init__(run)
        self.reached: set[str] = set()  # in this run
        self.hook: StepHook | None = None
        self.mark: Mark | None = None
        self.renames: Renames | None = None  # if the job has a step whose renaming the mark would not notice
        self.divergence: str | None = None  # why the job is held
        self.catching_up: set[str] = set()  # the steps that were called with catch_up=True
        self.patch_calls: dict[str, int] = {}  # how often this run has called `job.patched` with each name
        self.handling: dict[str, bool] = {}  # steps reached while an exception was handled: whether it was bikesched's
        self.went_on = False  # the handler has had the outcome of a step that this run recorded
        self.was_interrupted: bool | None = None  # whether an earlier run may have left a step unrecorded, once asked
        self.after_failures: AfterFailures | None = None  # from the first failure on
        self.took_message = False  # in this run
        self._pinned = False
        self._defaults_stored: list[asyncio.Future[WriteResult]] = []
        self._loaded_sequence = 0
        self._order: CompletionOrder | None = None

    async def load(self) -> None:
        rows = await self._run.node.steps.load(self._run.id)
        if not self._run.unwinding:
            self.mark = Mark.of(rows, self.fingerprint)
        for row in rows:
            step = Step.stored(row)
            self._take_in(step)
            self.steps[step.name] = step
            self._sequence = max(self._sequence, step.sequence)
        self._loaded_sequence = self._sequence
        if (at_risk := self._run.claim["at_risk"]) and not self._run.unwinding:
            self.renames = Renames(self._run.handler.fn, at_risk, self.steps.values())
        settled = [step for step in self.steps.values() if step.settled]
        # One outcome that no branch ran beside has no order to repeat.
        if settled and (settled[1:] or settled[0].order is not None or (self.mark and self.mark.interrupted)):
            self._order = self._new_order(settled)

    @cached_property
    def receiving(self) -> asyncio.Lock:
        """Held by the wait that is taking a message: see waits/messages.py."""
        return asyncio.Lock()

    @property
    def past(self) -> Mark | None:
        """The mark, while the replay has yet to reach it."""
        return self.mark if self.mark is not None and self.mark.ahead else None

    @property
    def retraces(self) -> bool:
        """Whether the handler may be at a place that an earlier run has been past."""
        if self._run.claim["fate"] is not None:  # only the search for compensations replays such a job's handler
            return not self._run.unwinding
        if (mark := self.mark) is None:
            return False
        return (
            mark.ahead
            or (mark.newest is not None and mark.newest not in self.reached)
            or bool(mark.kept - self.reached)
        )

    def fingerprint(self) -> str:
        return fingerprint(self._run.handler.fn)

    def next_mark(self, outcome: Outcome, complete: bool) -> dict[str, object]:
        """What `bikesched_finish` reads of the mark. Nothing leaves it to be the last recorded step."""
        if self._run.unwinding or not self.steps:
            return {}
        return next_mark(self, outcome, self._sequence, complete) | next_risks(self, outcome, self._run.handler.fn)

    def hold(self, cause: str, waits: list[str]) -> Outcome:
        self.divergence = f"{cause}. {WAYS_OUT}"
        return Outcome("held", exception=UsageError(f"the job is held: {self.divergence}"), awaiting=waits)

    async def enter(self, name: str) -> None:
        """Raise unless the handler may make a `job.*` call now."""
        run = self._run
        if self.hook is not None:
            await self.hook.before(name)
        if self._defaults_stored:  # no step may use them before a replay would too
            await asyncio.wait(self._defaults_stored)
            self._defaults_stored = [stored for stored in self._defaults_stored if not stored.done()]
        if run.outcome is not None:
            await run.branches.refuse()
        if (outer := stepping.get()) is not None:
            self.misuse(UsageError(f"step {name!r} is inside step {outer.name!r}. Call job.* from the handler only"))

    async def reach(self, name: str, kind: StepKind, plan: object = None) -> Step:
        """The handler has come to this step. Returns it as recorded, or new.

        `plan` is the `Plan` of a step that calls a function. The search for compensations collects those.
        """
        await self.enter(name)
        if name in self.reached:
            self.misuse(
                UsageError(f"the step name {name!r} is used twice in one run. In a loop, add a counter or an id")
            )
        self.reached.add(name)
        if (handled := sys.exception()) is not None:
            self.handling[name] = may_recur(handled)
        if (step := self.steps.get(name)) is None:
            step = self.add(name, kind)
        elif step.kind != kind:
            self.misuse(UsageError(f"step {name!r} was recorded as kind {step.kind!r}, and is now {kind!r}. Rename it"))
        branches = self._run.branches
        branches.note_call()
        if self.after_failures is not None:
            self.after_failures.reached(name, branches.current)
        if self.mark is not None and self.mark.ahead:
            if name in self.catching_up and not step.settled and name not in self.mark.steps:
                await self.pin_mark()
            else:
                await self.mark.pass_or_park(step, branches)
        renames = self.renames if step.state == "new" and name not in self.catching_up else None
        if renames is not None and (cause := renames.suspicion(name, self.went_on)):
            await branches.leave(self.hold(cause, []))
        if self._order is None and branches.alive:
            self._order = self._new_order([])
        if self._order is not None:
            await self._order.before(step)
        return step

    def add(self, name: str, kind: StepKind) -> Step:
        if len(self.steps) >= MAX_STEPS and not name.startswith(UNWINDING):
            self.misuse(UsageError(f"step {name!r} is one too many: a job has at most {MAX_STEPS:,} steps"))
        step = self.steps[name] = Step(name, kind)
        return step

    async def pin_mark(self) -> None:
        """Called before a step runs in the past, which after a crash would otherwise move the mark back."""
        run, branches = self._run, self._run.branches
        if self.mark is not None and not self._pinned:
            branches.begin_write()
            try:
                await run.node.steps.until_unlocked(run.id, run.number)
                pin = partial(pin_mark, job_id=run.id, run=run.number, steps=self.mark.steps)
                await run.node.database.for_engine.run(pin)
                self._pinned = True
            finally:
                branches.end_write()

    def may_be_undone(self) -> bool:
        """Whether the job has a step whose result would be void if it failed or was cancelled."""
        return any(step.compensable or step.kind in ("call", "spawn", "map") for step in self.steps.values())

    def record_cut_short(self, step: Step, emitted: Emitted | None) -> None:
        """The end of the run has cancelled the step's first attempt.

        If the job ends too, a retry by hand must know that the step may have undone a result, or used an undone one.
        """
        if step.state != "new":
            return
        outcome = self._run.outcome
        ends = outcome is not None and outcome.kind in ("cancelled", "failed")
        if step.kind == "compensation" or (ends and self.may_be_undone()):
            write = self.next_revision(step, "due", detail={"error": CUT_SHORT})._replace(attempts=0)
            self.write_late(step, write, emitted)

    async def deliver(self, step: Step) -> None:
        """The step is settled. Returns when the handler may have its outcome."""
        if self.missing_key is not None:
            await self._leave_undelivered(step)
        if self._order is not None:
            if self.mark is not None and self.mark.interrupted and step.sequence <= self._loaded_sequence:
                await self._order.let_branches_start(step)
            await self._order.after(step)
        if step.before_delivery is not None:
            step.before_delivery(step)
        if step.state != "succeeded" or step.child_count:  # a map may return its children's failures
            self.after_failures = self.after_failures or AfterFailures()
            self.after_failures.failed(step.name, self._run.branches.current, self._run.branches.count)
        if step.sequence > self._loaded_sequence:
            self.went_on = True
        elif self.mark is not None and self.mark.ahead:
            self.mark.note_outcome(step)
        if self.hook is not None:
            await self.hook.after(step.name)

    def recall(self, codec: Codec, text: str, what: str, source: str) -> Any:
        """Load a stored value. One that no longer fits its type would fit on no replay, so it fails the job."""
        try:
            return self.with_fixed_defaults(codec.load(text, what), codec, text, source)
        except SerializationError as error:
            self.misuse(error)

    def with_fixed_defaults(self, value: Any, codec: Codec, text: str, source: str) -> Any:
        """`value` was loaded from `text`. If that made up defaults, they are recorded, and later runs get the same.

        `source` says which of the job's values this is.
        """
        while codec.loads_differently(text, value):
            name = f"{RESERVED}defaults:{sha256(f'{source}:{codec.identity(text)}'.encode()).hexdigest()[:16]}"
            if name not in self.steps:
                with suppress(SerializationError):  # a private attribute, which cannot be stored
                    self._record_defaults(name, codec.dump(value, source))
                break
            text = self.steps[name].result or ""
            value = codec.load(text, source)
        return value

    def _record_defaults(self, name: str, text: str) -> None:
        if self._run.started is not None and self._run.outcome is None and self.writes:
            step = self.steps[name] = Step(name, "defaults", "succeeded", result=text)
            self._defaults_stored.append(self.write_late(step, self.next_revision(step, "succeeded", text), None))

    def misuse(self, error: BikeschedError) -> NoReturn:
        """Raise the error, and fail the job even if the handler catches it."""
        try:
            raise permanent(error)
        except BikeschedError:  # raised first, so that what is stored has a traceback
            self._run.fail_now(error)
            raise

    async def _leave_undelivered(self, step: Step) -> None:
        branches = self._run.branches
        branches.leaving = branches.leaving or Outcome("released", missing_key=self.missing_key)
        if step.before_delivery is not None:  # now that the run is leaving, this gives a message back
            step.before_delivery(step)
        await branches.leave(branches.leaving)

    def _new_order(self, settled: list[Step]) -> CompletionOrder:
        run = self._run
        store = partial(run.node.steps.record_completion_order, run.id, run.number)
        return CompletionOrder(run, run.branches, store, settled)
