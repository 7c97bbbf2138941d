"""Keeping apart the jobs that are suspected of crashing nodes. crashes.sql says how they are judged."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from bikesched._base.backoff import grown
from bikesched._run.run import Run

PROBATION = 30.0  # seconds, doubled by each further crash
LONGEST_PROBATION = 7 * 86400.0


class Suspects:
    """A node takes another suspect only while it runs fewer than the smallest of their cohorts.

    A suspect that outlasts its probation stops counting, so that a job that runs for days does not keep others out.
    """

    def __init__(self, on_room: Callable[[], None]) -> None:
        self._on_room = on_room
        self._probations: dict[Run, asyncio.TimerHandle] = {}
        self._cohort = 0  # the smallest among the runs on probation

    @property
    def have_room(self) -> bool:
        return not self._probations or len(self._probations) < self._cohort

    def add(self, run: Run) -> None:
        cohort = run.claim["cohort"] or 1
        self._cohort = min(self._cohort, cohort) if self._probations else cohort
        seconds = grown(PROBATION, 2, run.claim["crashes"] - 2, LONGEST_PROBATION)
        self._probations[run] = asyncio.get_running_loop().call_later(seconds, self._end_probation, run)

    def remove(self, runs: list[Run]) -> None:
        if self._probations:
            for run in runs:
                if (timer := self._probations.pop(run, None)) is not None:
                    timer.cancel()
            self._cohort = min((run.claim["cohort"] or 1 for run in self._probations), default=0)

    def _end_probation(self, run: Run) -> None:
        self.remove([run])
        self._on_room()
