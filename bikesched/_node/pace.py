"""How fast a node's slots become free."""

from __future__ import annotations

HORIZON = 0.02  # seconds
WORTHWHILE = 32  # jobs


class Pace:
    def __init__(self, slots: int) -> None:
        self.ended = 0  # short handlers, in the present stretch of time
        self.ahead = 0  # how many jobs to claim beyond the free slots: as many as will get one within the horizon
        self._most = 4 * slots
        self._since = 0.0
        self._expected = 0

    def measure(self, now: float) -> None:
        if (elapsed := now - self._since) >= HORIZON:
            self._expected, self._since, self.ended = int(self.ended * HORIZON / elapsed), now, 0
        expected = min(max(self._expected, self.ended), self._most)
        self.ahead = expected if expected >= WORTHWHILE else 0
