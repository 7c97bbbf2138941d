"""Noticing steps of the database's clock, by comparing it with the node's monotonic one. See `clock_steps.sql`."""

from __future__ import annotations

import time
from typing import NamedTuple

from bikesched._store.session import Session

TOLERANCE = 0.1  # seconds that a statement may take to reach the database, beyond the usual round trip


class _Reading(NamedTuple):
    offset: float  # the sum of the steps that the database had made up for
    lead: float  # the database's clock was at least this far ahead of the monotonic one
    round_trip: float


class DatabaseClock:
    """What the node expects the database's clock to read."""

    def __init__(self) -> None:
        self._reading: _Reading | None = None

    async def read(self, session: Session) -> bool:
        """Check the clock, and remember what it reads now. Returns whether it has stepped since the last reading."""
        before, sent = self._reading, time.monotonic()
        [row] = await session.call("check_clock", *self.expected())
        answered = time.monotonic()
        self._reading = _Reading(row["clock_offset"], row["clock"] - answered, answered - sent)
        return before is not None and before.offset != row["clock_offset"]

    def expected(self) -> tuple[object, ...]:
        """The arguments of `bikesched_check_clock`, for a statement that is sent now."""
        if (reading := self._reading) is None:
            return None, None, None
        earliest = time.monotonic() + reading.lead
        return reading.offset, earliest, earliest + 2 * reading.round_trip + TOLERANCE
