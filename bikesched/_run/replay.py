"""Finding a job's compensations. Functions cannot be stored, so the handler is replayed until it has named them all."""

from __future__ import annotations

import asyncio
import heapq
from dataclasses import replace
from typing import Any

from bikesched._model.errors import ErrorInfo
from bikesched._model.info import StepKind
from bikesched._run.job import Job
from bikesched._run.journal import Journal, Step
from bikesched._run.outcome import Outcome
from bikesched._run.run import Run
from bikesched._run.steps import Plan

PATIENCE = 60.0  # for a handler with no run_timeout that never gets to a step that it once reached

_OVER = Outcome("suspended")


async def find_plans(unwinding: Run, payload: object, wanted: set[str]) -> tuple[dict[str, Plan], ErrorInfo | None]:
    """The plans of the wanted steps that the handler still reaches, and what it raised. No step runs or is written.

    Results come at once on the first pass. That may let a branch raise, or win a race, before another has come as far
    as it once did. So if any step is missing, a second pass gives the results in the order in which they were recorded.
    """
    found: dict[str, Plan] = {}
    error = None
    for in_order in (False, True):
        if missing := wanted - found.keys():
            replay = await _replay(unwinding, payload, missing, in_order)
            found |= replay._journal.found
            error = replay.outcome.error if replay.outcome else None
    return found, error


async def _replay(unwinding: Run, payload: object, wanted: set[str], in_order: bool) -> _Replay:
    loop = asyncio.get_running_loop()
    over = asyncio.Event()
    replay = _Replay(unwinding.host, unwinding.handler, unwinding.claim, unwinding.queue, lambda _: over.set())
    replay._journal = _Recollection(replay, unwinding.journal.steps, wanted, in_order)
    replay.payload = payload
    limit = loop.call_later(unwinding.run_timeout or PATIENCE, replay.seal, _OVER)
    task = loop.create_task(replay.main())
    try:
        await over.wait()
    finally:
        limit.cancel()
        replay.seal(_OVER)
        del task  # held until here, since the loop keeps only a weak reference
    return replay


class _Replay(Run):
    payload: Any
    _journal: _Recollection

    async def execute(self) -> Outcome:
        await self.handler.fn(Job(self, self.payload))
        return _OVER

    def failure(self, error: BaseException) -> Outcome:
        return replace(_OVER, error=ErrorInfo.of(error))

    def fail_now(self, error: Exception) -> None:
        """The mistake that failed the job comes again, and must not stop the other branches."""

    def cancel(self, reason: str | None = None) -> None:
        """Likewise for the handler's own `job.cancel()`."""

    def when_quiet(self, awaiting: list[str]) -> None:
        if not self._journal.release_next():
            self.seal(_OVER)


class _Recollection(Journal):
    """Steps with no result park. Failures are held back until all branches are quiet, and then come one at a time:
    in a task group the first would cancel the branches that have yet to reach their steps."""

    def __init__(self, run: Run, steps: dict[str, Step], wanted: set[str], in_order: bool) -> None:
        super().__init__(run)
        self.steps = dict(steps)
        self.found: dict[str, Plan] = {}
        self._wanted = wanted
        self._in_order = in_order
        self._held: list[tuple[int, str, asyncio.Future[None]]] = []

    async def load(self) -> None:
        """The unwinding run has loaded them."""

    async def reach(self, name: str, kind: StepKind, plan: Plan | None = None) -> Step:
        step = await super().reach(name, kind, plan)
        branches = self._run.branches
        if name in self._wanted and plan is not None:
            self.found[name] = plan
            if len(self.found) == len(self._wanted):
                self._run.seal(_OVER)
                await branches.refuse()
        if step.state in ("new", "due", "waiting"):
            await branches.park(None)
        elif self._in_order or step.state != "succeeded":
            turn = asyncio.get_running_loop().create_future()
            heapq.heappush(self._held, (step.sequence, name, turn))
            await branches.park(None, turn)
        return step

    def release_next(self) -> bool:
        while self._held:
            if not (turn := heapq.heappop(self._held)[2]).done():
                turn.set_result(None)
                return True
        return False
