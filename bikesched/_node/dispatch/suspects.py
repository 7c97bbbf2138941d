"""Keeping apart the jobs that are suspected of crashing nodes. crashes.sql says how they are judged."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from bikesched._base.backoff import grown
from bikesched._run.run import Run

PROBATION = 30.0  # seconds, doubled by each further crash
LONGEST_PROBATION = 7 * 86400.0
QUARANTINE_FROM = 8  # blame; a job fails at 12
LONGEST_QUARANTINE = 300.0  # seconds


class Suspects:
    """A node takes another suspect only while it runs fewer than the smallest of their cohorts.

    A suspect that outlasts its probation stops counting, so that a job that runs for days does not keep others out.

    Attributes:
        quarantined: A run whose job is about to fail for its crashes. The node starts no other job beside it, since the
            cause may be a stream of new jobs, each of which crashes too few nodes to be suspected.
    """

    def __init__(self, on_room: Callable[[], None]) -> None:
        self.quarantined: Run | None = None
        self._on_room = on_room
        self._loop = asyncio.get_running_loop()
        self._probations: dict[Run, asyncio.TimerHandle] = {}
        self._quarantine: asyncio.TimerHandle | None = None
        self._cohort = 0  # the smallest among the runs on probation

    @property
    def have_room(self) -> bool:
        return not self._probations or len(self._probations) < self._cohort

    def add(self, run: Run) -> None:
        cohort = run.claim["cohort"] or 1
        self._cohort = min(self._cohort, cohort) if self._probations else cohort
        seconds = grown(PROBATION, 2, run.claim["crashes"] - 2, LONGEST_PROBATION)
        self._probations[run] = self._loop.call_later(seconds, self.remove, [run])
        if (run.claim["blame"] or 0) >= QUARANTINE_FROM and self.quarantined is None:
            self.quarantined, self._quarantine = run, self._loop.call_later(LONGEST_QUARANTINE, self._end_quarantine)

    def remove(self, runs: list[Run]) -> None:
        if not self._probations:
            return
        for run in runs:
            if (timer := self._probations.pop(run, None)) is not None:
                timer.cancel()
                self._on_room()
            if run is self.quarantined:
                self._end_quarantine()
        self._cohort = min((run.claim["cohort"] or 1 for run in self._probations), default=0)

    def _end_quarantine(self) -> None:
        if self._quarantine is not None:
            self._quarantine.cancel()
        self.quarantined = self._quarantine = None
        self._on_room()
