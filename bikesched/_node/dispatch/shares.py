"""Sharing a node's claims between fair names and the rest.

A claim serves one share: a fair name, whose groups the database puts in turn, or all other names together. Among the
shares that have jobs of the highest priority, it goes to the one that has asked for the fewest jobs.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Protocol, TypeVar

from bikesched._store.dispatch import ClaimedJob
from bikesched._store.lanes import PAST_ALL, priority_part

OTHER_NAMES = ""


class SharedLane(Protocol):
    name: str
    priority: int
    cursor: bytes
    fair: bool
    drained: bool

    @property
    def worth_asking(self) -> bool: ...


L = TypeVar("L", bound=SharedLane)


class Shares:
    def __init__(self) -> None:
        self._asked: dict[str, int] = {}
        self._level = 0  # a share that had no work resumes from here, so idling earns it no claims
        self._last: str | None = None  # loses a tie, or it would get two claims in a row

    def choose(self, lanes: Sequence[L], wanted: int) -> tuple[list[L], bytes]:
        """The lanes for the next claim, and a cutoff that keeps it from overtaking the more urgent jobs of others."""
        # Pass over a lane that the last claim emptied, once, or a trickle of urgent jobs would keep slots idle.
        contenders = [lane for lane in lanes if not lane.drained] or lanes
        for lane in lanes:
            lane.drained = False
        first = min(contenders, key=self._rank)
        share, self._level = _share(first), self._count(first)
        self._asked[share] = self._level + wanted
        self._last = share

        def included(lane: L) -> bool:
            return _share(lane) == share and (not lane.fair or lane.priority == first.priority)

        cutoffs = (priority_part(lane.cursor) + PAST_ALL for lane in contenders if not included(lane))
        return list(filter(included, lanes)), min(cutoffs, default=PAST_ALL)

    def _rank(self, lane: SharedLane) -> tuple[bytes, bool, int, bool]:
        return priority_part(lane.cursor), not lane.worth_asking, self._count(lane), _share(lane) == self._last

    def _count(self, lane: SharedLane) -> int:
        return max(self._asked.get(_share(lane), 0), self._level)


def in_turn(jobs: list[ClaimedJob]) -> list[ClaimedJob]:
    """The jobs of one claim in the order in which they get slots: one of each group, then a second of each."""
    groups: dict[str | None, list[ClaimedJob]] = {}
    for job in jobs:
        groups.setdefault(job["group_key"], []).append(job)
    return [job for job in chain.from_iterable(zip_longest(*groups.values())) if job is not None]


def _share(lane: SharedLane) -> str:
    return lane.name if lane.fair else OTHER_NAMES
