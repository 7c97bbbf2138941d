"""Keeping steady time on the node's monotonic clock, whatever the database's does. See `clock_steps.sql`."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from bikesched._store.session import Session

TOLERANCE = 0.1  # seconds that a statement may take to reach the database, beyond the usual round trip
SETTLING_TIME = 60.0  # seconds for which a new node gives way to one that disagrees with its first reading


class _Reading(NamedTuple):
    steady: float
    lead: float  # steady time is at least this far ahead of the monotonic clock
    round_trip: float
    step: int  # the number of the last step that was recorded
    offset: float  # how far the database's clock was ahead of steady time


class DatabaseClock:
    def __init__(self) -> None:
        self._reading: _Reading | None = None
        self._settled_at = math.inf

    async def read(self, session: Session) -> bool:
        """Compare the database's clock with the node's. Returns whether it has stepped since the last reading."""
        before = self._reading
        for confirming in (False, True):  # a delay is unlikely to happen twice, but a step stays
            sent = time.monotonic()
            [row] = await session.call("check_clock", *self.expected(confirming))
            answered = time.monotonic()
            if not row["doubt"]:
                break
        lead, round_trip = row["steady"] - answered, answered - sent
        if before is None:
            self._settled_at = answered + SETTLING_TIME
        else:  # change it only as far as this reading requires, so that a slow answer does not blur it
            lead = min(max(before.lead, lead), row["steady"] - sent)
            round_trip = min(round_trip, 2 * before.round_trip)
        self._reading = _Reading(row["steady"], lead, round_trip, row["step"], row["clock_offset"])
        return before is not None and abs(before.offset - row["clock_offset"]) > TOLERANCE

    def expected(self, confirming: bool = False) -> tuple[object, ...]:
        """The arguments of `bikesched_check_clock`, for a statement that is sent now."""
        if (reading := self._reading) is None:
            return None, None, None, None, None
        now = time.monotonic()
        earliest = now + reading.lead
        last_read = reading.steady if now < self._settled_at else None
        latest = earliest + 2 * reading.round_trip + TOLERANCE
        return earliest, latest, reading.step, last_read, None if confirming else reading.offset
