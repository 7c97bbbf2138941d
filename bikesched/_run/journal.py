"""The steps of one job, as its run knows and records them."""

from __future__ import annotations

import asyncio
import json
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn
from uuid import UUID

from pydantic_core import to_json

from bikesched._base.arguments import name_of
from bikesched._base.errors import BikeschedError, ErrorInfo, InvalidArgument, SerializationError, UsageError
from bikesched._codec.serialization import Codec
from bikesched._model.info import StepKind, StepState
from bikesched._model.new_jobs import NewEvent
from bikesched._model.observations import EventPublished, JobScheduled, Observation
from bikesched._run.context import stepping
from bikesched._run.outcome import permanent
from bikesched._run.playback import Playback
from bikesched._store.steps import Answer, Effect, StepWrite

if TYPE_CHECKING:
    from bikesched._run.run import Run
    from bikesched._run.steps import Plan

MAX_STEPS = 25_000
RESERVED = "bikesched:"
UNWINDING = RESERVED + "unwind:"  # a manual retry forgets the steps that start with this
UNDO = UNWINDING + "undo:"


@dataclass(slots=True)
class Step:
    """In the order of `bikesched_load_steps`."""

    name: str
    kind: StepKind
    state: StepState | Literal["new"] = "new"
    revision: int = 0
    sequence: int = 0
    attempts: int = 0
    generation: int = 0
    result: str | None = None
    error: str | None = None
    label: str | None = None
    overdue: bool | None = None
    compensable: bool | None = None
    child_count: int | None = None
    wave: int | None = None

    @property
    def error_info(self) -> ErrorInfo:
        assert self.error is not None
        return ErrorInfo(**json.loads(self.error))


def step_name(name: object) -> str:
    name = name_of(name, "a step's name")
    if name.startswith(RESERVED):
        raise InvalidArgument(f"a step's name must not start with {RESERVED!r}, which is kept for bikesched's own")
    return name


class Journal:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.steps: dict[str, Step] = {}
        self.reached: set[str] = set()  # in this run
        self._sequence = 0
        self._playback: Playback | None = None

    async def load(self) -> None:
        for _, *fields in await self._run.node.steps.loads.submit(self._run.id):
            step = Step(*fields)
            self.steps[step.name] = step
            self._sequence = max(self._sequence, step.sequence)
        if settled := [step for step in self.steps.values() if step.state not in ("waiting", "due")]:
            self._playback = Playback(self._run, settled)

    async def reach(self, name: str, kind: StepKind, plan: Plan | None = None) -> Step:
        """The handler has come to this step. Returns it as recorded, or new."""
        run = self._run
        if run.outcome is not None:
            await run.branches.refuse()
        if (outer := stepping.get()) is not None:
            self.misuse(UsageError(f"step {name!r} is inside step {outer.name!r}. Call job.* from the handler only"))
        if name in self.reached:
            self.misuse(
                UsageError(f"the step name {name!r} is used twice in one run. In a loop, add a counter or an id")
            )
        self.reached.add(name)
        if (step := self.steps.get(name)) is None:
            if len(self.steps) >= MAX_STEPS and not name.startswith(UNWINDING):
                self.misuse(UsageError(f"step {name!r} is one too many: a job has at most {MAX_STEPS:,} steps"))
            step = self.steps[name] = Step(name, kind)
        elif step.kind != kind:
            self.misuse(UsageError(f"step {name!r} was recorded as kind {step.kind!r}, and is now {kind!r}. Rename it"))
        branches = run.branches
        branches.note_call()
        if self._playback is None and branches.alive:
            self._playback = Playback(run, [])
        if self._playback is not None:
            await self._playback.before(step)
        return step

    async def deliver(self, step: Step) -> None:
        """The step is settled. Returns when the handler may have its outcome."""
        if self._playback is not None:
            await self._playback.after(step)

    def recall(self, codec: Codec, text: str, what: str) -> Any:
        """A stored value that no longer fits its type would not fit on any replay, so it fails the job."""
        try:
            return codec.load(text, what)
        except SerializationError as error:
            self.misuse(error)

    def misuse(self, error: BikeschedError) -> NoReturn:
        """Raise the error, and fail the job even if the handler catches it."""
        try:
            raise permanent(error)
        except BikeschedError:  # raised first, so that what is stored has a traceback
            self._run.fail_now(error)
            raise

    def draft(
        self,
        step: Step,
        state: StepState,
        result: str | None = None,
        duration: float = 0,
        detail: dict[str, object] | None = None,
    ) -> StepWrite:
        """The step's next revision. `detail` is what `bikesched_record_steps` reads from its JSON."""
        self._sequence += 1
        run = self._run
        given = detail and {key: value for key, value in detail.items() if value is not None}
        return StepWrite(
            run.id,
            run.number,
            step.name,
            step.kind,
            state,
            step.revision + 1,
            self._sequence,
            step.attempts,
            result,
            duration,
            to_json(given).decode() if given else None,
        )

    async def write(self, step: Step, draft: StepWrite, effect: Effect | None = None) -> None:
        """Returns after the commit. Cancelling the caller does not stop the write."""
        branches, store = self._run.branches, self._run.node.steps
        branches.begin_write()
        try:
            self._stored(step, draft, effect, await store.write(draft, effect))
        except asyncio.CancelledError:
            # That may have withdrawn it. A revision counts once, and sending it again is cheaper than shielding all.
            branches.begin_write()
            store.write(draft, effect).add_done_callback(partial(self._stored_late, step, draft, effect))
            raise
        finally:
            branches.end_write()

    def apply(self, step: Step, draft: StepWrite, answer: Answer) -> None:
        """Bring a step up to what the database says after a write."""
        if answer is not None and answer["lost"]:
            self._run.hand_back()
            return
        if draft.revision > step.revision:
            step.revision, step.sequence = draft.revision, draft.sequence
        if answer is None:
            step.state, step.result = draft.state, draft.result  # type: ignore[assignment]
            step.error = json.dumps(json.loads(draft.detail or "")["error"]) if draft.state == "failed" else None
            return
        step.state, step.attempts, step.result = answer["state"], answer["attempts"], answer["result"]
        step.error, step.label, step.overdue = answer["error"], answer["label"], answer["overdue"]
        if answer["cancelled"]:
            self._run.cancel()

    def check(self, names: list[str]) -> None:
        """Ask how these waits stand, and resume those that are settled."""
        run = self._run
        asked = [(self.steps[name], self.steps[name].revision) for name in names]
        drafts = [
            StepWrite(run.id, run.number, step.name, step.kind, "waiting", 0, 0, 0, None, 0, None) for step, _ in asked
        ]
        run.branches.begin_write()
        answers = asyncio.gather(*map(run.node.steps.write, drafts), return_exceptions=True)
        answers.add_done_callback(partial(self._checked, asked, drafts))

    def _checked(
        self,
        asked: list[tuple[Step, int]],
        drafts: list[StepWrite],
        answers: asyncio.Future[list[Answer | BaseException]],
    ) -> None:
        for (step, revision), draft, answer in zip(asked, drafts, answers.result(), strict=True):
            # A slow answer must not undo what has happened to the step since.
            if not isinstance(answer, BaseException) and (step.state, step.revision) == ("waiting", revision):
                self.apply(step, draft, answer)
        self._run.branches.resume({step.name for step, _ in asked if step.state != "waiting"})
        self._run.branches.end_write()

    def _stored(self, step: Step, draft: StepWrite, effect: Effect | None, answer: Answer) -> None:
        self.apply(step, draft, answer)
        if effect is not None and (observers := self._run.node.observers) and not (answer and answer["lost"]):
            for observation in _observations(effect):
                observers.tell(observation)

    def _stored_late(self, step: Step, draft: StepWrite, effect: Effect | None, answer: asyncio.Future[Answer]) -> None:
        if answer.exception() is None:
            self._stored(step, draft, effect, answer.result())
        self._run.branches.end_write()


def _observations(effect: Effect) -> list[Observation]:
    if isinstance(effect, NewEvent):
        return [EventPublished(UUID(effect.id), effect.name, effect.key)]
    return [JobScheduled(UUID(id), job.name, job.queue) for id, job in zip(effect.ids, effect.options, strict=True)]
