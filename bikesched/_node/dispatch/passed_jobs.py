"""The locked jobs that a busy lane's cursor has passed. Otherwise each claim would read all that ran behind them."""

from __future__ import annotations

from collections.abc import Iterable

from bikesched._store.lanes import PAST_ALL, due_time

PASS_AFTER = 0.2  # seconds until a cursor passes a locked job; other claims lock jobs for less
REVISIT_AFTER = 1.0  # seconds between tries at that job
MAX_REVISITS = 16  # with more jobs than this, the cursor goes back instead


class PassedJobs:
    def __init__(self) -> None:
        self.revisit_at: dict[bytes, float] = {}  # when to try each sort key again, soonest first
        self._stuck_at = PAST_ALL  # the sort key of a locked job that claims have had to skip, and since when
        self._stuck_since = 0.0

    def next_cursor(self, old: bytes, new: bytes, now: float, created: Iterable[float]) -> bytes:
        """The next claim's cursor. The last one began at `old`, and the first job that it left is at `new`.

        `created` has the creation times of the jobs that it took. If they are much later than that job's due time, many
        others may have run in between, so the job is passed without waiting.
        """
        if new in self.revisit_at:
            return new + b"\0"
        if new != old:
            if old[:-1] in self.revisit_at:  # if it is locked too, it has probably been so for as long
                self._stuck_at = new
            return new
        if new != self._stuck_at:
            self._stuck_at, self._stuck_since = new, now
        if now - self._stuck_since < PASS_AFTER and max(created, default=0) < due_time(new) + PASS_AFTER:
            return new
        self.revisit_later(new, now)
        return new + b"\0"

    def revisit_later(self, key: bytes, now: float) -> None:
        self.revisit_at.pop(key, None)
        self.revisit_at[key] = now + REVISIT_AFTER

    def due(self, now: float) -> bytes | None:
        """The sort key of a job to try again."""
        return None if len(self.revisit_at) > MAX_REVISITS else self._first_due(now)

    def too_many_are_due(self, now: float) -> bool:
        return len(self.revisit_at) > MAX_REVISITS and self._first_due(now) is not None

    def _first_due(self, now: float) -> bytes | None:
        key, at = next(iter(self.revisit_at.items()))
        return key if at <= now else None

    def forget_all(self) -> tuple[bytes, bytes]:
        """Returns the first and the last of their sort keys."""
        self._stuck_at, last = min(self.revisit_at), max(self.revisit_at)
        self.revisit_at.clear()
        return self._stuck_at, last
