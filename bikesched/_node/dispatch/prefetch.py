"""How many jobs to claim beyond the free slots."""

from __future__ import annotations

HORIZON = 0.02  # seconds
SMALLEST_PREFETCH = 32  # jobs; fewer are not worth it


class Prefetch:
    """Estimates how many slots will become free within the horizon, from how many just have.

    Attributes:
        ended: How many short handlers have ended in the present measuring period.
        count: How many jobs to prefetch.
    """

    def __init__(self, slots: int, smallest: int = SMALLEST_PREFETCH, horizon: float = HORIZON) -> None:
        self.ended = 0
        self.count = 0
        self._most = 4 * slots
        self._smallest = smallest
        self._horizon = horizon
        self._since = 0.0
        self._expected = 0

    def measure(self, now: float) -> None:
        if (elapsed := now - self._since) >= self._horizon:
            self._expected, self._since, self.ended = int(self.ended * self._horizon / elapsed), now, 0
        expected = min(max(self._expected, self.ended), self._most)
        self.count = expected if expected >= self._smallest else 0
