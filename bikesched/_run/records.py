"""Writes the steps of one job, and keeps the run's copy of each as the database has it."""

from __future__ import annotations

import asyncio
import json
from functools import partial
from typing import Protocol
from uuid import UUID

from pydantic_core import to_json

from bikesched._base.errors import ErrorInfo
from bikesched._model.info import StepState
from bikesched._model.mailboxes import NewMessage
from bikesched._model.new_jobs import NewEvent
from bikesched._model.observations import EventPublished, ItemsEmitted, JobScheduled, MessageSent, Observation
from bikesched._run.branches import Branches, BranchOwner
from bikesched._run.context import RunIdentity
from bikesched._run.missing_keys import key_missing_for_step
from bikesched._run.step import Step
from bikesched._store.steps import Effect, StepWrite, WriteResult
from bikesched._store.streams import Emitted


class JournalOwner(RunIdentity, BranchOwner, Protocol):
    """What `Journal` needs of its run. `Run` documents the members."""

    unwinding: bool
    started: float | None

    @property
    def branches(self) -> Branches: ...
    def fail_now(self, error: Exception) -> None: ...
    def cancel(self, reason: str | None = None) -> None: ...
    def hand_back(self) -> None: ...


class StepRecords:
    def __init__(self, run: JournalOwner) -> None:
        self._run = run
        self.steps: dict[str, Step] = {}
        self.missing_key: str | None = None  # the id of a key that one of the steps needs, and this node lacks
        self._sequence = 0

    def next_revision(
        self,
        step: Step,
        state: StepState,
        result: str | None = None,
        duration: float = 0,
        detail: dict[str, object] | None = None,
    ) -> StepWrite:
        """The write that gives the step this state. `detail` is what `bikesched_record_steps` reads from its JSON."""
        self._sequence += 1
        run = self._run
        given = detail and {key: value for key, value in detail.items() if value is not None}
        if given and isinstance(error := given.get("error"), ErrorInfo):
            given["error"] = run.node.builder.codecs.texts.conceal_error(error, [step.name])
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

    async def write(self, step: Step, write: StepWrite, effect: Effect | None = None) -> None:
        """Returns after the commit. Cancelling the caller does not stop the write."""
        branches, store = self._run.branches, self._run.node.steps
        branches.begin_write()
        try:
            self._stored(step, write, effect, await store.write(write, effect))
        except asyncio.CancelledError:
            # The cancellation may have taken the write out of its batch, so send it again. The database ignores a
            # repeated revision, and this is cheaper than shielding every write.
            self.write_late(step, write, effect)
            raise
        finally:
            branches.end_write()

    def write_late(self, step: Step, write: StepWrite, effect: Effect | None) -> asyncio.Future[WriteResult]:
        """As `write`, for a caller that cannot await. The run is not reported before the write has ended."""
        self._run.branches.begin_write()
        stored = self._run.node.steps.write(write, effect)
        stored.add_done_callback(partial(self._stored_late, step, write, effect))
        return stored

    def apply(self, step: Step, write: StepWrite, answer: WriteResult) -> None:
        """Bring a step up to what the database says after a write."""
        if answer is not None and answer["lost"]:
            self._run.hand_back()
            return
        if write.revision > step.revision:
            step.revision, step.sequence = write.revision, write.sequence
        if answer is None:
            step.state, step.result = write.state, write.result
            step.error = json.dumps(json.loads(write.detail or "")["error"]) if write.state == "failed" else None
            if step.error is not None:
                self._take_in(step)
            return
        step.state, step.attempts, step.result = answer["state"], answer["attempts"], answer["result"]
        step.error, step.label, step.overdue = answer["error"], answer["label"], answer["overdue"]
        self._take_in(step)
        if answer["cancelled"]:
            self._run.cancel()

    def check(self, names: list[str]) -> None:
        """Read the state of these waits, and resume those that are settled."""
        run = self._run
        asked = [(self.steps[name], self.steps[name].revision) for name in names]
        writes = [
            StepWrite(run.id, run.number, step.name, step.kind, "waiting", 0, 0, 0, None, 0, None) for step, _ in asked
        ]
        run.branches.begin_write()
        answers = asyncio.gather(*map(run.node.steps.write, writes), return_exceptions=True)
        answers.add_done_callback(partial(self._checked, asked, writes))

    def _take_in(self, step: Step) -> None:
        """The step's result and error are as stored. Note if they need a missing key, and make the error readable."""
        codecs = self._run.node.builder.codecs
        self.missing_key = self.missing_key or key_missing_for_step(codecs, step)
        if step.error is not None:
            step.error = to_json(codecs.texts.reveal_error(json.loads(step.error))).decode()

    def _checked(
        self,
        asked: list[tuple[Step, int]],
        writes: list[StepWrite],
        answers: asyncio.Future[list[WriteResult | BaseException]],
    ) -> None:
        for (step, revision), write, answer in zip(asked, writes, answers.result(), strict=True):
            # Ignore the reply if the step has changed since it was asked about.
            if not isinstance(answer, BaseException) and (step.state, step.revision) == ("waiting", revision):
                self.apply(step, write, answer)
        self._run.branches.resume({step.name for step, _ in asked if step.state != "waiting"})
        self._run.branches.end_write()

    def _stored(self, step: Step, write: StepWrite, effect: Effect | None, answer: WriteResult) -> None:
        self.apply(step, write, answer)
        if effect is not None and (observers := self._run.node.observers) and not (answer and answer["lost"]):
            for observation in _observations(self._run, effect):
                observers.tell(observation)

    def _stored_late(
        self, step: Step, write: StepWrite, effect: Effect | None, answer: asyncio.Future[WriteResult]
    ) -> None:
        if answer.exception() is None:
            self._stored(step, write, effect, answer.result())
        self._run.branches.end_write()


def _observations(run: JournalOwner, effect: Effect) -> list[Observation]:
    if isinstance(effect, Emitted):
        return [] if effect.item is None else [ItemsEmitted(run.id, run.handler.job.name, effect.item.stream, 1)]
    if isinstance(effect, NewMessage):
        return [MessageSent(UUID(effect.id), effect.mailbox, effect.key)]
    if isinstance(effect, NewEvent):
        return [EventPublished(UUID(effect.id), effect.name, effect.key)]
    return [JobScheduled(UUID(id), job.name, job.queue) for id, job in zip(effect.ids, effect.options, strict=True)]
