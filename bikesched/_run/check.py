"""Replaying a live job up to its mark, to see whether this code could go on with it. No step runs."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from bikesched._base.tasks import spawn
from bikesched._model.info import StepKind
from bikesched._run.journal import Journal
from bikesched._run.node_context import NodeContext
from bikesched._run.outcome import Outcome
from bikesched._run.run import Run
from bikesched._run.step import Step
from bikesched._store.marks import ReplayableJob
from bikesched._store.steps import StepStore, StoredStep

REPLAY_TIMEOUT = 60.0  # for a handler that has no run_timeout

_PASSED = Outcome("suspended")


class LoadedSteps(StepStore):
    """Stands in for a node's step store: it gives out steps that are loaded already, and has no connection to write."""

    def __init__(self, steps: Mapping[UUID, list[StoredStep]]) -> None:
        self._steps = steps

    async def load(self, job_id: UUID) -> list[StoredStep]:
        return self._steps[job_id]

    def record_completion_order(self, job_id: UUID, run: int, number: int, names: list[str]) -> asyncio.Future[None]:
        return _ready(None)

    def report_progress(self, job_id: UUID, run: int, progress: str) -> asyncio.Future[None]:
        return _ready(None)


class CheckRun(Run):
    """Its node's `steps` must be a `LoadedSteps`."""

    def __init__(self, node: NodeContext, name: str, job: ReplayableJob) -> None:
        self._over = asyncio.get_running_loop().create_future()
        super().__init__(node, node.handlers[name], job, job["queue"], self._over.set_result)
        self._journal = _CheckJournal(self)

    @property
    def run_timeout(self) -> float:
        return super().run_timeout or REPLAY_TIMEOUT

    async def start(self) -> None:
        """Returns when the replay is over."""
        task = spawn(self.main(), self.node.variables.copy())
        await self._over
        del task  # held until here, since the loop keeps only a weak reference

    async def execute(self) -> Outcome:
        mark = self.journal.mark
        in_past = mark is not None and mark.ahead and not mark.accepted
        return await super().execute() if in_past or self.journal.renames is not None else _PASSED

    @property
    def problem(self) -> str | None:
        """What would become of the job, unless it would go on."""
        assert self.outcome is not None
        if self.outcome.kind == "held":
            return f"would be held: {self.journal.divergence}"
        if self.outcome.missing_key is not None:
            return f"would be left to other nodes, for lack of the key {self.outcome.missing_key}"
        if self.outcome.kind == "cancelled":
            return "would be cancelled by its handler, before the step where it had got to"
        return None if self.outcome.error is None else f"would fail: {self.outcome.error}"


class _CheckJournal(Journal):
    """Ends the run where a real one would go on to do something."""

    writes = False

    async def reach(self, name: str, kind: StepKind, plan: object = None) -> Step:
        step = await super().reach(name, kind, plan)
        if (self.past is None and self.renames is None) or not step.settled:
            self._run.seal(_PASSED)
            await self._run.branches.refuse()
        return step

    async def pin_mark(self) -> None:
        """Nothing is written."""


def _ready(value: Any) -> asyncio.Future[Any]:
    future = asyncio.get_running_loop().create_future()
    future.set_result(value)
    return future
