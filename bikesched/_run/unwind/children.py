"""Compensating the children of a `job.call`, `job.spawn` or `job.map`."""

from __future__ import annotations

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from bikesched._base.errors import MissingKey, SerializationError, Suspended
from bikesched._codec.serialization import Codec
from bikesched._model.info import StepState
from bikesched._run.children import MAX_CHILDREN
from bikesched._run.context import CurrentStep, current_step, stepping
from bikesched._run.outcome import Outcome, judge, permanent
from bikesched._run.output import close_attempt
from bikesched._run.step import UNWINDING, Step
from bikesched._run.steps.plan import Plan
from bikesched._store.steps import StepWrite

PAGE = 500  # results that are read at a time
SAVE_EVERY = 1.0  # seconds; after a crash, the compensations since the last save run again, under the same keys


@dataclass(slots=True, kw_only=True)
class ChildrenPlan(Plan):
    """One record serves a map of any size. An attempt goes through the children that are not undone yet, the last
    first, and fails if any of them did. Until the record succeeds, its `result` holds how far it has come.

    Attributes:
        below: Children at this position and above have been tried.
        failed: The positions of those that are still to be undone.
    """

    subject: Step
    result_codec: Codec
    below: int = MAX_CHILDREN
    failed: set[int] = field(default_factory=set)

    async def call(self, step: Step) -> None:
        assert self.retry is not None
        if step.result is not None:
            self.below, failed = json.loads(step.result)
            self.failed = set(failed)
        await self.record_beginning(step)
        failure, retryable, saved = None, False, time.monotonic()
        async with aclosing(self._remaining()) as remaining:
            async for position, result in remaining:
                name = f"{UNWINDING}undo-child-{position}:{self.subject.name}"
                if (error := await self._undo(step, name, position, result)) is None:
                    self.failed.discard(position)
                else:
                    self.failed.add(position)
                    if not retryable:  # one child's permanent error must not cost the others their attempts
                        failure, retryable = error, judge(error, self.retry, 1, 2).kind == "retrying"
                self.below = min(self.below, position)
                emitted = close_attempt(self.run, name, kept=error is None)
                if emitted or time.monotonic() - saved > SAVE_EVERY:
                    await self.record_due(step, emitted)
                    if self.run.outcome is not None:
                        await self.run.branches.refuse()
                    saved = time.monotonic()
        if failure is not None:
            raise failure

    def next_revision(self, step: Step, state: StepState, result: str | None = None, **detail: Any) -> StepWrite:
        progress = None if state == "succeeded" else json.dumps([self.below, sorted(self.failed)])
        return Plan.next_revision(self, step, state, progress, **detail)

    async def _undo(self, step: Step, name: str, position: int, text: str) -> BaseException | None:
        """Compensate one child, under a key of its own. Returns what that raised."""
        try:
            result = self.result_codec.load(text, f"the result of child {position}")
        except MissingKey as error:
            current_step()._postponed, branches = True, self.run.branches
            branches.leaving = branches.leaving or Outcome("released", missing_key=error.key_id)
            await self.record_due(step)
            raise Suspended from None
        except SerializationError as error:
            return permanent(error)
        whole, current = current_step(), CurrentStep(self.run.id, name, step.attempts, step.generation)
        token = stepping.set(current)
        try:
            await self.invoke(self.fn, (result,))
        except BaseException as error:
            if current._postponed:
                whole._postponed = True
                await self.record_due(step)
            if current._postponed or self._interrupts(error):
                raise
            return error
        finally:
            stepping.reset(token)
        return None

    async def _remaining(self) -> AsyncGenerator[tuple[int, str], None]:
        """The position and result of each child that succeeded and is not undone."""
        store = self.run.node.steps
        # The parent's own copy of the results that it has seen also covers children that were deleted since.
        outcomes = json.loads(self.subject.result or "[]") if self.subject.kind != "spawn" else []
        seen: dict[int, str] = dict(outcome for outcome in outcomes if len(outcome) == 2)
        children = await store.succeeded_children(self.run.id, self.subject.name)
        ids = {child["child_position"]: child["id"] for child in children if child["child_position"] not in seen}
        positions = sorted((n for n in (*seen, *ids) if n < self.below or n in self.failed), reverse=True)
        page: dict[UUID, str | None] = {}
        for index, position in enumerate(positions):
            if position in seen:
                yield position, seen[position]
                continue
            if ids[position] not in page:
                page = await store.results([ids[n] for n in positions[index : index + PAGE] if n in ids])
            if (result := page[ids[position]]) is not None:
                yield position, result
