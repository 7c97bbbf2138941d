"""Finding a job's compensations. Functions cannot be stored, so the handler is replayed until it has named them all."""

from __future__ import annotations

import asyncio
import heapq
from typing import Any

from bikesched._model.info import StepKind
from bikesched._run.job import Job
from bikesched._run.journal import Journal, Step
from bikesched._run.outcome import Outcome
from bikesched._run.run import Run
from bikesched._run.steps import Plan

PATIENCE = 60.0  # for a handler with no run_timeout that never gets to a step that it once reached

_OVER = Outcome("suspended")


async def find_plans(unwinding: Run, payload: object, wanted: set[str]) -> dict[str, Plan]:
    """The plans of those of the wanted steps that the handler still reaches. Nothing runs, and nothing is written."""
    loop = asyncio.get_running_loop()
    over = asyncio.Event()
    replay = _Replay(unwinding.host, unwinding.handler, unwinding.claim, unwinding.queue, lambda _: over.set())
    journal = replay._journal = _Recollection(replay, unwinding.journal.steps, wanted)
    replay.payload = payload
    limit = loop.call_later(unwinding.run_timeout or PATIENCE, replay.seal, _OVER)
    task = loop.create_task(replay.main())
    try:
        await over.wait()
    finally:
        limit.cancel()
        replay.seal(_OVER)
        del task  # held until here, since the loop keeps only a weak reference
    return journal.found


class _Replay(Run):
    payload: Any
    _journal: _Recollection

    async def execute(self) -> Outcome:
        await self.handler.fn(Job(self, self.payload))
        return _OVER

    def failure(self, error: BaseException) -> Outcome:
        return _OVER

    def fail_now(self, error: Exception) -> None:
        """The mistake that failed the job comes again, and must not stop the other branches."""

    def cancel(self, reason: str | None = None) -> None:
        """Likewise for the handler's own `job.cancel()`."""

    def when_quiet(self, awaiting: list[str]) -> None:
        if not self._journal.release_a_failure():
            self.seal(_OVER)


class _Recollection(Journal):
    """Steps with no result park. Failures are held back until all branches are quiet, and then come one at a time:
    in a task group the first would cancel the branches that have yet to reach their steps."""

    def __init__(self, run: Run, steps: dict[str, Step], wanted: set[str]) -> None:
        super().__init__(run)
        self.steps = dict(steps)
        self.found: dict[str, Plan] = {}
        self._wanted = wanted
        self._failures: list[tuple[int, str, asyncio.Future[None]]] = []

    async def load(self) -> None:
        """The unwinding run has loaded them."""

    async def reach(self, name: str, kind: StepKind, plan: Plan | None = None) -> Step:
        step = await super().reach(name, kind, plan)
        branches = self._run.branches
        if step.state in ("failed", "timed_out"):
            turn = asyncio.get_running_loop().create_future()
            heapq.heappush(self._failures, (step.sequence, name, turn))
            await branches.park(None, turn)
        elif step.state != "succeeded":
            await branches.park(None)
        elif name in self._wanted and plan is not None:
            self.found[name] = plan
            if len(self.found) == len(self._wanted):
                self._run.seal(_OVER)
                await branches.refuse()
        return step

    def release_a_failure(self) -> bool:
        while self._failures:
            if not (turn := heapq.heappop(self._failures)[2]).done():
                turn.set_result(None)
                return True
        return False
