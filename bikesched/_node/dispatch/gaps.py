"""Keeping claims short when a lane's cursor goes back: to a locked job, or because the clock has been set back.

Jobs that have run then lie ahead of the cursor. While an old snapshot keeps their index entries, every claim would walk
over them all. So a lane remembers the range of sort keys in which it has no job.
"""

from __future__ import annotations

from typing import NamedTuple

from bikesched._store.dispatch import Claim
from bikesched._store.lanes import BEFORE_ALL, PAST_ALL, due_time

SMALLEST_STEP = 1.0  # seconds. Commits overtake each other by less, and so short a range is cheap to read.


class Gap(NamedTuple):
    """A lane has no job after `start` and before `end`, unless its notification is still to come."""

    start: bytes
    end: bytes


def narrowed(gap: Gap | None, cursor: bytes, first: bytes, last: bytes) -> Gap | None:
    """The gap of a lane with that cursor, once it also has jobs from `first` to `last`."""
    start, end = gap or (BEFORE_ALL, cursor)
    if last < end:
        return Gap(max(start, last), end)
    if gap is not None and first > start:
        return Gap(start, min(first, end))
    return None


def skipping(claim: Claim, gaps: dict[int, Gap]) -> Claim:
    """The claim without these gaps: it names each of their lanes once more, at the end, for the jobs behind the gap."""
    lanes, cursors, rooms = claim.lanes, claim.cursors, claim.node_rooms
    assert lanes is not None and cursors is not None and rooms is not None
    return claim._replace(
        lanes=lanes + [lanes[n] for n in gaps],
        cursors=cursors + [gap.end for gap in gaps.values()],
        node_rooms=rooms + [rooms[n] for n in gaps],
        last_keys=[gaps[n].start if n in gaps else None for n in range(len(lanes) + len(gaps))],
    )


def after_claim(answered: list[bytes | None], gaps: dict[int, Gap]) -> tuple[list[bytes | None], dict[int, Gap]]:
    """Each lane's cursor and the gaps that are left, from the cursors in the answer to a claim that skipped `gaps`."""
    if not gaps:
        return answered, gaps
    cursors, left = answered[: -len(gaps)], {}
    for (n, gap), behind in zip(gaps.items(), answered[-len(gaps) :], strict=True):
        if cursors[n] is None:
            cursors[n] = behind
        else:
            left[n] = Gap(gap.start, behind or PAST_ALL)
    return cursors, left


class ClockPeak:
    """The latest time that the database's clock is known to have shown."""

    def __init__(self) -> None:
        self._time = 0.0

    def reached(self, time: float) -> None:
        self._time = max(self._time, time)

    def bound(self, last: bytes) -> bytes:
        """Takes the last sort key of some new jobs. Returns it if jobs that sort later may have run, else PAST_ALL.

        A claim with no bound also finds jobs that have not been announced yet, so that is the usual case.
        """
        if last is PAST_ALL:
            return last
        if (time := due_time(last)) > self._time:
            self._time = time
        return last if time < self._time - SMALLEST_STEP else PAST_ALL
