"""Giving the branches of a replay their recorded outcomes in the order in which they first came.

Given all at once, they could send the handler another way: another branch would win a race, or one that a failure
once cancelled would get further, and run a step that it never reached before.
"""

from __future__ import annotations

import asyncio
import heapq
from itertools import count
from typing import TYPE_CHECKING

from bikesched._run.branches import LOOP_TURNS, LOOP_TURNS_WITH_BRANCHES, this_task

if TYPE_CHECKING:
    from bikesched._run.journal import Step
    from bikesched._run.run import Run


class Playback:
    def __init__(self, run: Run, settled: list[str]) -> None:
        self._run = run
        self._places = dict(zip(settled, count()))
        self._end = len(settled)  # the place of all steps that have yet to run
        self._next = 0
        self._held: list[tuple[int, int, bool, asyncio.Future[None]]] = []  # a heap of place, arrival, succeeded, turn
        self._arrivals = count()
        self._releaser: asyncio.Task[None] | None = None

    async def wait_for_turn(self, step: Step) -> None:
        if self._next > self._end or step.state == "waiting":
            return
        place = self._places.get(step.name, self._end)
        if self._releaser is None:
            if this_task() is self._run.task:  # as far as can be known, it is alone
                self._next = min(place + 1, self._end)
                return
            self._run.branches.begin_write()  # so that the run does not suspend meanwhile
            self._releaser = asyncio.create_task(self._release_all())
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._held, (place, next(self._arrivals), step.state == "succeeded", turn))
        await turn

    async def _release_all(self) -> None:
        """Between two outcomes, the handler gets the loop turns that it needs to act on the first."""
        idle, last_succeeded = 0, False
        try:
            while self._held and self._run.outcome is None:
                waiting = len(self._held)
                await asyncio.sleep(0)
                idle = idle + 1 if len(self._held) == waiting else 0
                is_next = self._held[0][0] == self._next < self._end
                if idle >= (LOOP_TURNS if last_succeeded and is_next else LOOP_TURNS_WITH_BRANCHES):
                    idle, last_succeeded = 0, self._release()
        finally:
            self._releaser = None
            self._run.branches.end_write()

    def _release(self) -> bool:
        """Lets the steps in the first place go on. Returns whether they had succeeded."""
        place, _, succeeded, _ = self._held[0]
        while self._held and self._held[0][0] == place:
            if not (turn := heapq.heappop(self._held)[-1]).done():
                turn.set_result(None)
        if place < self._end or self._next == self._end:
            self._next = place + 1
        return succeeded
