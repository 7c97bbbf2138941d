"""Making a run of each claimed job, and starting it."""

from __future__ import annotations

from collections.abc import Callable

from bikesched._base.tasks import spawn
from bikesched._node.dispatch.lanes import Lane
from bikesched._run.node_context import NodeContext
from bikesched._run.run import Run
from bikesched._run.unwind import UndoableRun
from bikesched._store.dispatch import ClaimedJob


class Runner:
    """Gives each run a task on the node's loop. `Slots` decides only when a run starts."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context

    def create(self, jobs: list[ClaimedJob], lanes: list[Lane], on_outcome: Callable[[Run], None]) -> list[Run]:
        context = self._context
        runs: list[Run] = []
        for job in jobs:
            lane = lanes[job["lane"] - 1]
            runs.append(UndoableRun(context, context.handlers[lane.name], job, lane.queue, on_outcome))
        return runs

    def start(self, run: Run) -> object:
        """Keep what this returns until the run has its outcome: the loop holds only weak references to tasks."""
        return spawn(run.main(), self._context.variables.copy())
