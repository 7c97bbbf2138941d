"""Finding a job's compensations. Functions cannot be stored, so the handler is replayed until it has named them all."""

from __future__ import annotations

import asyncio
import heapq
import sys
from dataclasses import replace
from types import NoneType
from typing import Any

from bikesched._model.errors import ErrorInfo
from bikesched._model.info import StepKind
from bikesched._run.job import Job
from bikesched._run.journal import Journal, Step
from bikesched._run.outcome import Outcome
from bikesched._run.run import Run
from bikesched._run.steps import Plan

PATIENCE = 60.0  # for a handler with no run_timeout that never gets to a step that it once reached
MOST_WITHHELD = 20

_OVER = Outcome("suspended")


async def find_plans(unwinding: Run, payload: object, wanted: set[str]) -> tuple[dict[str, Plan], ErrorInfo | None]:
    """The plans of the wanted steps that the handler still reaches, and what it raised. No step runs or is written.

    One branch may raise, or win a race, before another has come as far as it once did. So if steps are missing, the
    handler is replayed with its outcomes given one at a time, as they were recorded; and while steps are still missing,
    again without the outcome that it was given last.
    """
    found: dict[str, Plan] = {}
    withheld: set[str] = set()
    error, in_order = None, False
    while (missing := wanted - found.keys()) and len(withheld) < MOST_WITHHELD:
        replay = await _replay(unwinding, payload, missing, in_order, withheld)
        found |= replay._journal.found
        error = error or (replay.outcome.error if replay.outcome else None)
        if in_order:
            if replay._journal.last_released is None:
                break
            withheld.add(replay._journal.last_released)
        in_order = True
    return found, error


async def _replay(unwinding: Run, payload: object, wanted: set[str], in_order: bool, withheld: set[str]) -> _Replay:
    loop = asyncio.get_running_loop()
    over = asyncio.Event()
    replay = _Replay(unwinding.host, unwinding.handler, unwinding.claim, unwinding.queue, lambda _: over.set())
    replay._journal = _Recollection(replay, unwinding.journal.steps, wanted, in_order, withheld)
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

    def __init__(self, run: Run, steps: dict[str, Step], wanted: set[str], in_order: bool, withheld: set[str]) -> None:
        super().__init__(run)
        self.steps = dict(steps)
        self.found: dict[str, Plan] = {}
        self.last_released: str | None = None
        self._wanted = wanted
        self._in_order = in_order
        self._withheld = withheld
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
        if step.state == "new" and self._in_order and self._gives_nothing(kind, plan):
            # A deploy may have put it before the steps that are wanted, and the handler can go on without it.
            step = Step(name, kind, "succeeded", sequence=sys.maxsize)
        if step.state in ("new", "due", "waiting") or name in self._withheld:
            await branches.park(None)
        elif self._in_order or step.state != "succeeded":
            turn = asyncio.get_running_loop().create_future()
            heapq.heappush(self._held, (step.sequence, name, turn))
            branches.hasty = self._in_order
            await branches.park(None, turn)
        return step

    def _gives_nothing(self, kind: StepKind, plan: Plan | None) -> bool:
        if plan is None:
            return kind in ("sleep", "no_return")
        return any(plan.codec is self._run.host.drafter.codecs.of(nothing) for nothing in (None, NoneType))

    def release_next(self) -> bool:
        while self._held:
            _, name, turn = heapq.heappop(self._held)
            if not turn.done():
                self.last_released = name
                self._run.branches.hasty = self._in_order and bool(self._held)
                turn.set_result(None)
                return True
        return False
