"""What a node knows of where the claimable jobs are.

A lane is the due jobs of one name, queue, priority and kind, in order. For each lane that may have work, the node
keeps a *head*: a place that is no later than the lane's first job. Claims move cursors on, and news moves them back.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from uuid import UUID

from bikesched._model.limits import NO_LIMITS, Limits
from bikesched._store.dispatch import PAST_ALL, Claim

MAX_SPAN = 500
FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.1  # for a lane whose first job somebody else has locked


@dataclass(slots=True, eq=False)
class Lane:
    key: str
    name: str
    queue: str
    limits: Limits
    suspect: bool
    limited: bool  # by either of those two
    head: bytes
    held_until: float = 0
    pause: float = 0  # not 0 while a lock, and not a limit, is what holds it
    plenty: bool = False  # the last claim left some, so two claims at once will both get work
    asked: bool = False

    @property
    def family(self) -> tuple[str, str, str]:
        """Lanes that differ only in priority are held by the same limits and pauses."""
        return self.name, self.queue, self.key.rpartition("\t")[2]


@dataclass(slots=True, eq=False)
class Request:
    """One claim. It collects the news that comes while it is under way, which its answer may not reflect."""

    wanted: int
    lanes: list[Lane]
    cursors: list[bytes]
    cutoff: bytes
    ahead: bool = False  # it reserves no slots
    rooms: dict[str, int] = field(default_factory=dict)  # reserved of the names that have `slots`
    news: dict[str, bytes] = field(default_factory=dict)
    holds_outdated: bool = False

    def claim(self, passing_turns: list[UUID]) -> Claim:
        keys, rooms = [lane.key for lane in self.lanes], [self.rooms.get(lane.name) for lane in self.lanes]
        return Claim(self.wanted, keys, self.cursors, self.cutoff, rooms, passing_turns or None)


class Lanes:
    def __init__(self, limits_of: Callable[[str, str], Limits | None]) -> None:
        """`limits_of(name, queue)` is None for the jobs that the node does not work on."""
        self._limits_of = limits_of
        self._lanes: dict[str, Lane] = {}
        self._requests: list[Request] = []
        self._span = MAX_SPAN  # how many lanes a claim looks into; each costs it up to a batch of rows

    def hear(self, key: str, place: bytes) -> bool:
        """A job at or after that place has become claimable. Returns whether that concerns this node."""
        if (lane := self._lanes.get(key)) is None:
            name, queue, _, kind = key.split("\t")
            if (limits := self._limits_of(name, queue)) is None:
                return False
            suspect = kind == "suspect"
            lane = self._lanes[key] = Lane(key, name, queue, limits, suspect, suspect or limits != NO_LIMITS, place)
        lane.head, lane.asked = min(lane.head, place), False
        if lane.pause:
            lane.held_until = 0
        for request in self._requests:
            request.news[key] = min(request.news.get(key, PAST_ALL), place)
        return True

    def expect(self, key: str) -> bool:
        """A job of that lane has ended, and the next of its group is likely to have its priority.

        Returns whether that one would outrank a lane, and then has the next claim look for it.
        """
        outranks = min(map(_priority, self._lanes), default=math.inf) < _priority(key)
        return outranks and self.hear(key.rpartition("\t")[0] + "\tfirst", bytes(1))

    def release(self, names: Iterable[str] | None = None) -> None:
        """A limit or a pause may have lifted, for these names or for any."""
        chosen = None if names is None else set(names)
        for lane in self._lanes.values():
            if lane.held_until and (chosen is None or lane.name in chosen):
                lane.held_until = 0
        for request in self._requests:
            request.holds_outdated = True

    def request(
        self, want: Callable[[list[Lane], float], tuple[int, bool]], now: float, has_room: Callable[[Lane], bool]
    ) -> Request | None:
        """The lanes that can hold the best jobs, as many as are wanted."""
        open_lanes = self._open(now, has_room)
        if all(lane.asked and not lane.plenty for lane in open_lanes):
            return None
        wanted, ahead = want(open_lanes, now)
        if wanted <= 0:
            return None
        best = heapq.nsmallest(min(wanted, self._span) + 1, open_lanes, key=attrgetter("head"))
        second_suspect = [n for n, lane in enumerate(best) if lane.suspect][1:]
        count = min([wanted, self._span, *second_suspect])
        cutoff = best[count].head if count < len(best) else PAST_ALL
        request = Request(wanted, best[:count], [lane.head for lane in best[:count]], cutoff, ahead)
        for lane in request.lanes:
            lane.asked = True
        self._requests.append(request)
        return request

    def _open(self, now: float, has_room: Callable[[Lane], bool]) -> list[Lane]:
        """Not those behind a lane that a limit has closed: if it lifts meanwhile, they would overtake that one."""
        open_lanes, closed = [], dict[tuple[str, str, str], bytes]()
        for lane in self._lanes.values():
            if lane.held_until <= now and has_room(lane):
                open_lanes.append(lane)
            elif lane.limited and not lane.pause:
                closed[lane.family] = min(lane.head, closed.get(lane.family, PAST_ALL))
        if not closed:
            return open_lanes
        return [lane for lane in open_lanes if lane.head < closed.get(lane.family, PAST_ALL)]

    def answer(
        self,
        request: Request,
        cursors: Sequence[bytes | None] | None,
        holds: Sequence[float | None],
        served: set[int],
        claimed: int,
        now: float,
    ) -> None:
        """With no `cursors`, the claim was not made."""
        self._requests.remove(request)
        if cursors is None:
            for lane in request.lanes:
                lane.asked = False
            return
        self._span = 2 * len(served) - 1 if claimed == request.wanted else min(4 * self._span, MAX_SPAN)
        for n, (lane, head, hold) in enumerate(zip(request.lanes, cursors, holds, strict=True)):
            if self._lanes.get(lane.key) is not lane:  # the other claim found it empty
                continue
            news = request.news.get(lane.key)
            stuck = head == request.cursors[n] and n not in served and n == 0 and hold is None and news is None
            lane.pause = min(lane.pause * 2 or FIRST_PAUSE, LONGEST_PAUSE) if stuck else 0
            lane.held_until = (
                now + (lane.pause if hold is None or request.holds_outdated else hold) if stuck or hold else 0
            )
            lane.plenty, lane.asked = head is not None and n in served, False
            lane.head = min(head or PAST_ALL, news or PAST_ALL)
            if lane.head is PAST_ALL:
                del self._lanes[lane.key]

    def all_held(self, now: float) -> bool:
        return all(lane.held_until > now for lane in self._lanes.values())

    def next_release(self, now: float) -> float:
        """Seconds until a held lane is worth asking for again."""
        return min((lane.held_until for lane in self._lanes.values() if lane.held_until > now), default=math.inf) - now


def _priority(key: str) -> int:
    return int(key.split("\t")[2])
