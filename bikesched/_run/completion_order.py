"""Gives branches the outcomes of their steps in the same order on every run.

Another order could send the handler another way: another branch would win a race, or one that a failure once cancelled
would get further. The order of commits cannot be used, since their replies can overtake each other. So the outcomes
that are handed over together get a number, which is stored first (in the column `wave`). A replay follows the numbers.

Between two numbers, the branches get a few loop turns. An agent needs more, and threads too. So in a job that runs one,
the next number waits until every branch has come to a `job.*` call, in the first run as in a replay.
"""

from __future__ import annotations

import asyncio
import heapq
import math
from collections.abc import Awaitable, Callable
from itertools import count
from typing import NamedTuple

from bikesched._base.tasks import spawn
from bikesched._run.branches import LOOP_TURNS, LOOP_TURNS_WITH_BRANCHES, Branches, BranchOwner, this_task
from bikesched._run.outside_steps import until_quiet
from bikesched._run.step import Step

UNNUMBERED = math.inf  # sorts after every stored number
SLOW_BRANCH_TIMEOUT = 5.0  # a branch that takes longer may be polling for another, and is not waited for again


class _Held(NamedTuple):
    order: float
    sequence: int
    arrival: int
    step: Step
    release: asyncio.Future[None]


class CompletionOrder:
    def __init__(
        self,
        run: BranchOwner,
        branches: Branches,
        store: Callable[[int, list[str]], Awaitable[None]],
        settled: list[Step],
    ) -> None:
        """`store` saves the number of the named steps. `settled` is in the order of the commits."""
        self._run = run
        self._branches = branches
        self._store = store
        self._commit_indexes = {step.name: index for index, step in enumerate(settled)}
        self._next_commit_index = 0
        self._unreached: dict[float, set[str]] = {}  # the names of numbered steps, by number
        for step in settled:
            if step.order is not None:
                self._unreached.setdefault(step.order, set()).add(step.name)
        self._last_recorded = int(max(self._unreached, default=0))
        self._last_released = 0.0
        self._last_succeeded = True
        self._overtaken = False  # outcomes were handed over since the handler's own task reached its step
        self._held: list[_Held] = []  # a heap
        self._arrivals = count()
        self._releaser: asyncio.Task[None] | None = None

    async def before(self, step: Step) -> None:
        """Hold a step back until all numbered outcomes are handed over, since one may cancel its branch."""
        if this_task() is self._run.task:
            self._overtaken = False
        if step.state in ("new", "due") and (self._unreached or (self._held and self._held[0].order < UNNUMBERED)):
            await self._hold(step, UNNUMBERED)

    async def let_branches_start(self, step: Step) -> None:
        """After a crash, an outcome may lack its number although a branch ran beside it.

        That branch must come to its own steps first, or the handler could cancel it before it has.
        """
        if step.order is None:
            with self._branches.kept_awake():
                for _ in range(LOOP_TURNS):
                    await asyncio.sleep(0)

    async def after(self, step: Step) -> None:
        """Returns when the handler may have the step's outcome."""
        index = self._commit_indexes.get(step.name, -1)
        if step.order is not None:
            self._unreached.get(step.order, set()).discard(step.name)
            if not self._unreached.get(step.order):
                self._unreached.pop(step.order, None)
            await self._hold(step, step.order)
        elif self._contested or index > self._next_commit_index:  # an earlier commit may be another task's
            await self._hold(step, UNNUMBERED)
        self._next_commit_index = max(self._next_commit_index, index + 1)

    @property
    def _contested(self) -> bool:
        """Whether several tasks take outcomes, so that their order matters."""
        return self._overtaken or self._branches.alive

    def _hold(self, step: Step, order: float) -> asyncio.Future[None]:
        if self._releaser is None:
            self._branches.begin_write()  # so that the run does not suspend meanwhile
            self._releaser = spawn(self._release_all())
        release = asyncio.get_running_loop().create_future()
        heapq.heappush(self._held, _Held(order, step.sequence, next(self._arrivals), step, release))
        return release

    async def _release_all(self) -> None:
        """Hand over one number at a time, and give the handler enough loop turns to act on each."""
        idle = 0
        try:
            while self._held and self._run.outcome is None:
                waiting = len(self._held)
                await asyncio.sleep(0)
                idle = idle + 1 if len(self._held) == waiting else 0
                if idle >= (LOOP_TURNS if self._last_succeeded and self._is_next() else LOOP_TURNS_WITH_BRANCHES):
                    if self._branches.are_slow and self._run.task is not None:
                        self._branches.are_slow = await until_quiet(self._run.task, SLOW_BRANCH_TIMEOUT)
                    if self._run.outcome is None:
                        await self._release()
                    idle = 0
        finally:
            self._releaser = None
            self._branches.end_write()

    def _is_next(self) -> bool:
        """Whether the lowest number that is held comes next, and all of its steps have been reached."""
        order = self._held[0].order
        return not self._unreached or (order == self._last_released + 1 and order not in self._unreached)

    async def _release(self) -> None:
        order, members = self._held[0].order, []
        while self._held and self._held[0].order == order:
            members.append(heapq.heappop(self._held))
        outcomes = [each.step for each in members if each.step.state not in ("new", "due") and not each.release.done()]
        failure = None
        if order == UNNUMBERED and outcomes and self._contested:
            try:
                await self._record(outcomes)
            except Exception as error:
                failure = error
        self._last_released = order
        self._overtaken |= bool(outcomes)
        self._last_succeeded = all(step.state == "succeeded" for step in outcomes)
        for release in (each.release for each in members if not each.release.done()):
            if failure is None:
                release.set_result(None)
            else:
                release.set_exception(failure)

    async def _record(self, steps: list[Step]) -> None:
        self._last_recorded += 1
        await self._store(self._last_recorded, [step.name for step in steps])
        for step in steps:
            step.order = self._last_recorded
