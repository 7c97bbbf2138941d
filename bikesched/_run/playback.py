"""Giving branches their outcomes in the same order on every run.

In another order they could send the handler another way: another branch would win a race, or one that a failure once
cancelled would get further. Commits do not fix that order, since their answers can overtake each other. So outcomes go
to branches in *waves*, each of which is recorded first, and a replay repeats the waves.
"""

from __future__ import annotations

import asyncio
import heapq
import math
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from bikesched._base.tasks import spawn
from bikesched._run.branches import LOOP_TURNS, LOOP_TURNS_WITH_BRANCHES, this_task

if TYPE_CHECKING:
    from bikesched._run.journal import Step
    from bikesched._run.run import Run

NEXT_WAVE = math.inf  # it comes after all that are recorded


class _Held(NamedTuple):
    wave: float
    sequence: int
    arrival: int
    step: Step
    release: asyncio.Future[None]


class Playback:
    def __init__(self, run: Run, settled: list[Step]) -> None:
        """`settled` is in the order of the commits."""
        self._run = run
        self._places = {step.name: place for place, step in enumerate(settled)}
        self._next_place = 0
        self._absent: dict[float, set[str]] = {}  # by wave: the steps that this run has yet to reach
        for step in settled:
            if step.wave is not None:
                self._absent.setdefault(step.wave, set()).add(step.name)
        self._last_recorded = int(max(self._absent, default=0))
        self._last_released = 0.0
        self._last_succeeded = True
        self._overtaken = False  # a wave has come since the handler's own task reached its step
        self._held: list[_Held] = []  # a heap
        self._arrivals = count()
        self._releaser: asyncio.Task[None] | None = None

    async def before(self, step: Step) -> None:
        """No step starts until the recorded waves are over: one of them may cancel its branch."""
        if this_task() is self._run.task:
            self._overtaken = False
        if step.state in ("new", "due") and (self._absent or (self._held and self._held[0].wave < NEXT_WAVE)):
            await self._hold(step, NEXT_WAVE)

    async def after(self, step: Step) -> None:
        """Returns when the handler may have the step's outcome."""
        place = self._places.get(step.name, -1)
        if step.wave is not None:
            self._absent.get(step.wave, set()).discard(step.name)
            if not self._absent.get(step.wave):
                self._absent.pop(step.wave, None)
            await self._hold(step, step.wave)
        elif self._contested or place > self._next_place:  # a task that has yet to call may have come first
            await self._hold(step, NEXT_WAVE)
        self._next_place = max(self._next_place, place + 1)

    @property
    def _contested(self) -> bool:
        return self._overtaken or self._run.branches.alive

    def _hold(self, step: Step, wave: float) -> asyncio.Future[None]:
        if self._releaser is None:
            self._run.branches.begin_write()  # so that the run does not suspend meanwhile
            self._releaser = spawn(self._release_all())
        release = asyncio.get_running_loop().create_future()
        heapq.heappush(self._held, _Held(wave, step.sequence, next(self._arrivals), step, release))
        return release

    async def _release_all(self) -> None:
        """Between two waves, the handler gets the loop turns that it needs to act on the first."""
        idle = 0
        try:
            while self._held and self._run.outcome is None:
                waiting = len(self._held)
                await asyncio.sleep(0)
                idle = idle + 1 if len(self._held) == waiting else 0
                if idle >= (LOOP_TURNS if self._last_succeeded and self._is_next() else LOOP_TURNS_WITH_BRANCHES):
                    await self._release()
                    idle = 0
        finally:
            self._releaser = None
            self._run.branches.end_write()

    def _is_next(self) -> bool:
        """Whether nothing is missing of the first wave that is held, or before it."""
        wave = self._held[0].wave
        return not self._absent or (wave == self._last_released + 1 and wave not in self._absent)

    async def _release(self) -> None:
        wave, members = self._held[0].wave, []
        while self._held and self._held[0].wave == wave:
            members.append(heapq.heappop(self._held))
        outcomes = [each.step for each in members if each.step.state not in ("new", "due") and not each.release.done()]
        failure = None
        if wave == NEXT_WAVE and outcomes and self._contested:
            try:
                await self._record(outcomes)
            except Exception as error:
                failure = error
        self._last_released = wave
        self._overtaken |= bool(outcomes)
        self._last_succeeded = all(step.state == "succeeded" for step in outcomes)
        for release in (each.release for each in members if not each.release.done()):
            if failure is None:
                release.set_result(None)
            else:
                release.set_exception(failure)

    async def _record(self, steps: list[Step]) -> None:
        run = self._run
        self._last_recorded += 1
        await run.node.steps.waves.submit((run.id, run.number, self._last_recorded, [s.name for s in steps]))
        for step in steps:
            step.wave = self._last_recorded
