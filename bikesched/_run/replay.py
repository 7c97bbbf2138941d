"""Finding a job's compensations. Functions cannot be stored, so the handler is replayed until it has named them all."""

from __future__ import annotations

import asyncio
import heapq
import math
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, NoReturn

from bikesched._base.errors import ErrorInfo
from bikesched._base.tasks import spawn
from bikesched._model.info import StepKind
from bikesched._run.context import stepping
from bikesched._run.job import Job
from bikesched._run.journal import Journal, Step
from bikesched._run.outcome import Outcome
from bikesched._run.run import Run
from bikesched._run.steps import Plan

PATIENCE = 60.0  # for a handler with no run_timeout that never gets to a step that it once reached
MOST_WITHHELD = 20
MOST_POSTPONEMENTS = 20

_OVER = Outcome("suspended")


@dataclass(slots=True)
class Search:
    """The plans of the wanted steps that the handler still reaches, and what may have kept it from the others.

    Attributes:
        in_order: Recorded outcomes are given one at a time, as in every replay but the first.
        withheld: The steps whose outcomes are not given at all.
    """

    wanted: set[str]
    found: dict[str, Plan] = field(default_factory=dict)
    obstacle: str | None = None
    in_order: bool = False
    withheld: set[str] = field(default_factory=set)

    @property
    def complete(self) -> bool:
        return len(self.found) == len(self.wanted)


@asynccontextmanager
async def find_plans(unwinding: Run, payload: Callable[[], object], wanted: set[str]) -> AsyncIterator[Search]:
    """No step runs or is written. In the block, the handler stands at the last step found, so that a client which it
    opened around its steps is open for their compensations too.

    One branch may raise, or win a race, before another has come as far as it once did. So if steps are missing, the
    handler is replayed with its outcomes given one at a time, as they were recorded; and while steps are still missing,
    again without the outcome that it was given last.
    """
    search = Search(wanted)
    async with AsyncExitStack() as stack:
        while not search.complete and len(search.withheld) < MOST_WITHHELD:
            await stack.aclose()
            replay = await stack.enter_async_context(_Replay(unwinding, payload(), search).at_rest())
            if search.in_order:
                if replay.journal.last_released is None:
                    break
                search.withheld.add(replay.journal.last_released)
            search.in_order = True
        yield search


class _Replay(Run):
    def __init__(self, unwinding: Run, payload: object, search: Search) -> None:
        super().__init__(unwinding.node, unwinding.handler, unwinding.claim, unwinding.queue, self._note_end)
        self._recollection = _Recollection(self, unwinding.journal.steps, search)
        self._job = _ReplayedJob(self, Job(unwinding, payload))
        self._search = search
        self._resting, self._over = asyncio.Event(), asyncio.Event()

    @property
    def journal(self) -> _Recollection:
        return self._recollection

    @asynccontextmanager
    async def at_rest(self) -> AsyncIterator[_Replay]:
        """Enters once the handler has ended, or goes no further."""
        limit = asyncio.get_running_loop().call_later(self.run_timeout or PATIENCE, self.rest)
        task = spawn(self.main())
        try:
            await self._resting.wait()
            yield self
        finally:
            limit.cancel()
            self.seal(_OVER)
            await self._over.wait()
            del task  # held until here, since the loop keeps only a weak reference

    def rest(self) -> None:
        self._resting.set()

    @property
    def resting(self) -> bool:
        return self._resting.is_set()

    async def execute(self) -> Outcome:
        await self.handler.fn(self._job)
        return _OVER

    def failure(self, error: BaseException) -> Outcome:
        self._search.obstacle = f"it raised {ErrorInfo.of(error)}"
        return _OVER

    def fail_now(self, error: Exception) -> None:
        """The mistake that failed the job comes again, and must not stop the other branches."""

    def cancel(self, reason: str | None = None) -> None:
        """Likewise for the handler's own `job.cancel()`."""

    def when_quiet(self, awaiting: list[str]) -> None:
        if self.resting or not self.journal.release_next():
            self.rest()

    def _note_end(self, _: Run) -> None:
        self.rest()
        self._over.set()


class _ReplayedJob(Job[Any]):
    """A compensation that closes over `job` gets this one, and what it asks concerns the run that undoes the job."""

    __slots__ = ("_replay", "_unwinding")

    def __init__(self, replay: _Replay, unwinding: Job[Any]) -> None:
        super().__init__(replay, unwinding.payload)
        self._replay = replay
        self._unwinding = unwinding

    async def postpone(self, *args: Any, **options: Any) -> None:  # type: ignore[override]
        if stepping.get() is not None:
            await self._unwinding.postpone(*args, **options)
        if not self._replay.journal.passes_postponement():
            await self._replay.branches.park(None)

    async def cancel(self, reason: str | None = None) -> NoReturn:
        await Job.cancel(self if stepping.get() is None else self._unwinding, reason)


class _Recollection(Journal):
    """Steps with no result park. Failures are held back until all branches are quiet, and then come one at a time:
    in a task group the first would cancel the branches that have yet to reach their steps."""

    def __init__(self, replay: _Replay, steps: dict[str, Step], search: Search) -> None:
        super().__init__(replay)
        self.steps = dict(steps)
        self.last_released: str | None = None
        self._replay = replay
        self._search = search
        self._held: list[tuple[float, int, str, asyncio.Future[None]]] = []
        self._postponements = 0

    async def load(self) -> None:
        """The unwinding run has loaded them."""

    async def deliver(self, step: Step) -> None:
        """`reach` has put the outcomes in order, and nothing may be written."""

    async def reach(self, name: str, kind: StepKind, plan: Plan | None = None) -> Step:
        step = await super().reach(name, kind, plan)
        search, branches = self._search, self._run.branches
        if name in search.wanted and plan is not None and not self._replay.resting:
            search.found[name] = plan
            if search.complete:
                self._replay.rest()
        if step.state == "new" and search.in_order:
            # A deploy may have put it before the steps that are wanted.
            if self._gives_nothing(kind, plan):
                step = Step(name, kind, "succeeded", sequence=sys.maxsize)
            else:
                search.obstacle = search.obstacle or f"it stops at step {name!r}, which has no result"
        if step.state in ("new", "due", "waiting") or name in search.withheld or self._replay.resting:
            await branches.park(None)
        elif search.in_order or step.state != "succeeded":
            turn = asyncio.get_running_loop().create_future()
            # By wave, since a wait's sequence tells when it began, and not when its outcome came.
            heapq.heappush(self._held, (step.wave or math.inf, step.sequence, name, turn))
            branches.hasty = search.in_order
            await branches.park(None, turn)
        return step

    def passes_postponement(self) -> bool:
        """The handler once got past it, if the missing steps lie behind it. Undoing does not wait for that again."""
        self._postponements += 1
        return self._search.in_order and not self._replay.resting and self._postponements <= MOST_POSTPONEMENTS

    def _gives_nothing(self, kind: StepKind, plan: Plan | None) -> bool:
        if plan is None:
            return kind in ("sleep", "no_return")
        return any(plan.codec is self._run.node.builder.codecs.of(nothing) for nothing in (None, NoneType))

    def release_next(self) -> bool:
        while self._held:
            _, _, name, turn = heapq.heappop(self._held)
            if not turn.done():
                self.last_released = name
                self._run.branches.hasty = self._search.in_order and bool(self._held)
                turn.set_result(None)
                return True
        return False
