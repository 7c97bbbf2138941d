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
from bikesched._run.children import Children
from bikesched._run.context import stepping
from bikesched._run.job import Job
from bikesched._run.journal import Journal
from bikesched._run.outcome import Outcome
from bikesched._run.protocols import JobContext
from bikesched._run.run import Run
from bikesched._run.step import Step
from bikesched._run.steps.plan import Plan

REPLAY_TIMEOUT = 60.0  # for a handler that has no run_timeout, and hangs before a step that it once reached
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
    found: dict[str, Plan | Children] = field(default_factory=dict)
    obstacle: str | None = None
    in_order: bool = False
    withheld: set[str] = field(default_factory=set)

    @property
    def complete(self) -> bool:
        return len(self.found) == len(self.wanted)


@asynccontextmanager
async def find_plans(unwinding: JobContext, payload: Callable[[], object], wanted: set[str]) -> AsyncIterator[Search]:
    """No step runs or is written. Inside the block, the handler is paused at the last step found, so that a client
    which it opened around its steps is open for their compensations too.

    One branch may raise, or win a race, before another has come as far as it once did. So if steps are missing, the
    handler is replayed with its outcomes given one at a time, as they were recorded; and while steps are still missing,
    again without the outcome that it was given last.
    """
    search = Search(wanted)
    async with AsyncExitStack() as stack:
        while not search.complete and len(search.withheld) < MOST_WITHHELD:
            await stack.aclose()
            replay = await stack.enter_async_context(_SearchRun(unwinding, payload(), search).until_paused())
            if search.in_order:
                if replay.journal.last_released is None:
                    break
                search.withheld.add(replay.journal.last_released)
            search.in_order = True
        yield search


class _SearchRun(Run):
    """One replay of the handler, in which no step runs and nothing is written."""

    def __init__(self, unwinding: JobContext, payload: object, search: Search) -> None:
        super().__init__(unwinding.node, unwinding.handler, unwinding.claim, unwinding.queue, self._note_end)
        self.unwinding = False
        self._journal = self._search_journal = _SearchJournal(self, unwinding.journal.steps, search)
        self._job = self.job = _ReplayedJob(self, Job(unwinding, payload))
        self._search = search
        self._paused, self._over = asyncio.Event(), asyncio.Event()

    @property
    def journal(self) -> _SearchJournal:
        return self._search_journal

    @asynccontextmanager
    async def until_paused(self) -> AsyncIterator[_SearchRun]:
        """Enters once the handler has ended, or goes no further."""
        limit = asyncio.get_running_loop().call_later(self.run_timeout or REPLAY_TIMEOUT, self.pause)
        task = spawn(self.main())
        try:
            await self._paused.wait()
            yield self
        finally:
            limit.cancel()
            self.seal(_OVER)
            await self._over.wait()
            del task  # held until here, since the loop keeps only a weak reference

    def pause(self) -> None:
        self._paused.set()

    @property
    def paused(self) -> bool:
        return self._paused.is_set()

    async def execute(self) -> Outcome:
        if self.handler.mode == "loop":  # a plain `def` has no steps to find, and would do its work again
            await self.call_handler(self._job)
        return _OVER

    def failure(self, error: BaseException) -> Outcome:
        self._search.obstacle = f"it raised {ErrorInfo.of(error)}"
        return _OVER

    def fail_now(self, error: Exception) -> None:
        """Ignored: the replay repeats the error that failed the job, and the other branches must go on."""

    def cancel(self, reason: str | None = None) -> None:
        """Ignored: the replay repeats the handler's own `job.cancel()`, and the other branches must go on."""

    def when_quiet(self, awaiting: list[str]) -> None:
        if self.paused or self.journal.release_next():
            return
        if self._may_yet_go_on(None):
            self.branches.check_later()
        else:
            self.pause()

    def _note_end(self, _: Run) -> None:
        self.pause()
        self._over.set()


class _ReplayedJob(Job[Any]):
    """A compensation may close over this `job`. Its `postpone` and `cancel` are passed to the unwinding run."""

    __slots__ = ("_replay", "_unwinding")

    def __init__(self, replay: _SearchRun, unwinding: Job[Any]) -> None:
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

    def _children(self, step: str, job: object, options: dict[str, Any]) -> Children:
        children = self._replay.journal.children[step] = super()._children(step, job, options)
        return children


class _SearchJournal(Journal):
    """Steps with no result park. Failures are held back until all branches are quiet, and then come one at a time:
    in a task group the first would cancel the branches that have yet to reach their steps."""

    writes = False

    def __init__(self, replay: _SearchRun, steps: dict[str, Step], search: Search) -> None:
        super().__init__(replay)
        self.steps = dict(steps)
        self.children: dict[str, Children] = {}  # what the handler asked for, by step
        self.last_released: str | None = None
        self._replay = replay
        self._search = search
        self._held: list[tuple[float, int, str, asyncio.Future[None]]] = []
        self._postponements = 0

    @property
    def retraces(self) -> bool:
        return True

    async def load(self) -> None:
        """The steps are copied from the unwinding run."""

    async def deliver(self, step: Step) -> None:
        """`reach` has put the outcomes in order, and nothing may be written."""

    async def reach(self, name: str, kind: StepKind, plan: object = None) -> Step:
        step = await super().reach(name, kind)
        search, branches = self._search, self._run.branches
        plan = plan if isinstance(plan, Plan) else None
        found = plan or self.children.get(name)
        if name in search.wanted and found is not None and not self._replay.paused:
            search.found[name] = found
            if search.complete:
                self._replay.pause()
        if step.state == "new" and search.in_order:
            # A deploy may have added it before the wanted steps. Skip it if the handler needs no result from it.
            if self._returns_none(kind, plan):
                step = Step(name, kind, "succeeded", sequence=sys.maxsize)
            else:
                search.obstacle = search.obstacle or f"it stops at step {name!r}, which has no result"
        if step.state in ("new", "due", "waiting") or name in search.withheld or self._replay.paused:
            await branches.park(None)
        elif search.in_order or step.state != "succeeded":
            release = asyncio.get_running_loop().create_future()
            # By completion order, since a wait's sequence tells when it began, and not when its outcome came.
            heapq.heappush(self._held, (step.order or math.inf, step.sequence, name, release))
            branches.skips_quiet_time = search.in_order
            await branches.park(None, release)
        return step

    def passes_postponement(self) -> bool:
        """Whether to ignore a `job.postpone()`. If wanted steps come after it, an earlier run got past it."""
        self._postponements += 1
        return self._search.in_order and not self._replay.paused and self._postponements <= MOST_POSTPONEMENTS

    def _returns_none(self, kind: StepKind, plan: Plan | None) -> bool:
        if plan is None:
            return kind in ("sleep", "emit", "no_return")
        return any(plan.codec is self._run.node.builder.codecs.of(nothing) for nothing in (None, NoneType))

    def release_next(self) -> bool:
        while self._held:
            _, _, name, release = heapq.heappop(self._held)
            if not release.done():
                self.last_released = name
                self._run.branches.skips_quiet_time = self._search.in_order and bool(self._held)
                release.set_result(None)
                return True
        return False
