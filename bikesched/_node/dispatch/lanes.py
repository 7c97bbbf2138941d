"""What a node knows of where the claimable jobs are.

A lane is the due jobs of one name, queue, priority and kind, in order. For each lane that may have work, the node
keeps a cursor: a sort key that is no later than that of the lane's first job. Claims move a cursor forward, and
notifications of new jobs move it back.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from uuid import UUID

from bikesched._base.backoff import grown
from bikesched._model.limits import NO_LIMITS, Limits
from bikesched._node.dispatch.gaps import ClockPeak, Gap, after_claim, narrowed, skipping
from bikesched._node.dispatch.passed_jobs import PassedJobs
from bikesched._node.dispatch.shares import Shares
from bikesched._store.dispatch import Answer, Claim
from bikesched._store.lanes import BEFORE_ALL, PAST_ALL, LaneKey, is_turn, priority_part

MAX_SPAN = 500
FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.1  # for a lane whose first job another transaction has locked


@dataclass(slots=True, eq=False)
class Lane:
    key: str
    name: str
    queue: str
    priority: int = 0
    kind: str = "first"
    limits: Limits = NO_LIMITS
    cursor: bytes = PAST_ALL
    gap: Gap | None = None
    suspect: bool = False  # its jobs may have crashed nodes, and so run one at a time
    limited: bool = False  # it has limits, or is suspect
    held_until: float = 0  # no claim asks for it before then
    times_locked: int = 0  # how many claims in a row have found its first job locked
    passed: PassedJobs = field(default_factory=PassedJobs)
    plenty: bool = False  # the last claim left some jobs, so two claims at once will both get work
    asked: bool = False  # a claim in flight asks for it, and no new job has been announced since
    fair: bool = False  # its groups take turns, by this node's handler or by that of a node which started later
    drained: bool = False  # the last claim took all its jobs and had room for more

    @property
    def worth_asking(self) -> bool:
        return self.plenty or not self.asked

    def include(self, first: bytes, last: bytes) -> None:
        """Note that it has jobs between these sort keys."""
        if self.gap or last is not PAST_ALL:
            self.gap = None if self.fair or self.suspect else narrowed(self.gap, self.cursor, first, last)
        self.cursor = min(self.cursor, first)

    @property
    def family(self) -> tuple[str, str, str]:
        """Lanes that differ only in priority are held by the same limits and pauses."""
        return self.name, self.queue, self.kind


@dataclass(slots=True, eq=False)
class Request:
    """One claim. It collects the notifications that come while it is in flight, which its answer may not reflect."""

    wanted: int
    lanes: list[Lane]
    cursors: list[bytes]
    cutoff: bytes
    prefetch: bool = False  # it reserves no slots
    fair: bool = False
    largest: int | None = None  # the size of the largest payload that the node has memory for
    rooms: dict[str, int] = field(default_factory=dict)  # the slots reserved for each name that has a `slots` limit
    worker_rooms: dict[str, int] = field(default_factory=dict)  # likewise the threads or processes, see `WorkerRoom`
    gaps: dict[int, Gap] = field(default_factory=dict)  # by the lanes' positions
    announced: dict[str, bytes] = field(default_factory=dict)  # the earliest cursor announced for each lane
    ranges: dict[str, tuple[bytes, bytes]] = field(default_factory=dict)  # instead, where the last sort key is known
    revisit: bool = False  # it asks only for one locked job that its lane's cursor has passed
    holds_outdated: bool = False  # a limit or a pause may have lifted

    @property
    def limited(self) -> bool:
        return any(lane.limited for lane in self.lanes)

    def claim(self, pass_permits_of: list[UUID]) -> Claim:
        keys, rooms = [lane.key for lane in self.lanes], [self.rooms.get(lane.name) for lane in self.lanes]
        for n, lane in enumerate(self.lanes) if self.worker_rooms else ():
            if (room := self.worker_rooms.get(lane.name)) is not None:
                rooms[n] = min(room, rooms[n] or room)
        rated = any(lane.limited and (lane.limits.rate or lane.limits.group_rate) for lane in self.lanes)
        passing = pass_permits_of or None
        claim = Claim(self.wanted, keys, self.cursors, self.cutoff, rooms, passing, self.largest, rated, self.fair)
        if self.revisit:
            return claim._replace(last_keys=[self.cutoff])
        return skipping(claim, self.gaps) if self.gaps else claim

    def found_locked(self, n: int, cursor: bytes | None, served: set[int]) -> bool:
        """Whether that lane has jobs that it should have given, were they not locked. Limits are not considered."""
        if self.fair:  # its cursor moves with the turns, also if they give no job
            return not served and cursor is not None and priority_part(cursor) == priority_part(self.cursors[n])
        return n == 0 and cursor == self.cursors[n] and n not in served


class Lanes:
    def __init__(self, limits_of: Callable[[str, str], Limits | None]) -> None:
        """`limits_of(name, queue)` is None for the jobs that the node does not work on."""
        self.clock_peak = ClockPeak()
        self._limits_of = limits_of
        self._lanes: dict[str, Lane] = {}
        self._requests: list[Request] = []
        self._shares = Shares()
        self._span = MAX_SPAN  # how many lanes a claim looks into; each costs it up to a batch of rows

    def announce(self, key: str, cursor: bytes, last: bytes = PAST_ALL) -> bool:
        """Record that jobs from the cursor to `last` are claimable. Returns whether this node works on that lane."""
        if (lane := self._lanes.get(key)) is None:
            name, queue, priority, kind = LaneKey.parse(key)
            if (limits := self._limits_of(name, queue)) is None:
                return False
            suspect = kind == "suspect"
            limited = suspect or (replace(limits, fair=False) if limits.fair else limits) != NO_LIMITS
            lane = self._lanes[key] = Lane(key, name, queue, priority, kind, limits, suspect=suspect, limited=limited)
            lane.fair = limits.fair and not suspect
        if is_turn(cursor):
            lane.fair = True
        self._expect_jobs(lane, cursor, self.clock_peak.bound(last))
        return True

    def _expect_jobs(self, lane: Lane, first: bytes, last: bytes) -> None:
        lane.include(first, last)
        lane.asked = False
        if lane.times_locked:
            lane.held_until = 0
        for request in self._requests:
            if last is PAST_ALL:
                request.announced[lane.key] = min(request.announced.get(lane.key, PAST_ALL), first)
            else:
                lowest, highest = request.ranges.get(lane.key, (first, last))
                request.ranges[lane.key] = min(lowest, first), max(highest, last)

    def expect_successor(self, ended: Lane, claimed_from: bytes) -> bool:
        """A job of that lane has ended, and the next job of its group is likely to have the same priority.

        If that priority is above some other lane's, make the next claim look for that job, and return True.
        """
        if not any(lane.priority < ended.priority for lane in self._lanes.values()):
            return False
        # It sorts after the job that has ended, unless that one was last due for a retry or a resumption.
        cursor = claimed_from if ended.kind == "first" else BEFORE_ALL
        return self.announce(str(LaneKey(ended.name, ended.queue, ended.priority, "first")), cursor)

    def release(self, names: Iterable[str] | None = None) -> None:
        """End the holds on the lanes of these names, or on all lanes: a limit or a pause may have lifted."""
        chosen = None if names is None else set(names)
        for lane in self._lanes.values():
            if lane.held_until and (chosen is None or lane.name in chosen):
                lane.held_until = 0
        for request in self._requests:
            request.holds_outdated = True

    def request(
        self, want: Callable[[list[Lane], float], tuple[int, bool]], now: float, has_room: Callable[[Lane], bool]
    ) -> Request | None:
        """Plan a claim on the lanes whose cursors come first. None if there is nothing to ask for."""
        open_lanes = self._open(now, has_room)
        if not any(lane.worth_asking for lane in open_lanes):
            return None
        wanted, prefetch = want(open_lanes, now)
        if wanted <= 0:
            return None
        for lane in open_lanes:
            if lane.passed.revisit_at and not lane.fair and (key := lane.passed.due(now)) is not None:
                lane.passed.revisit_later(key, now)
                self._requests.append(request := Request(1, [lane], [key], key, prefetch, revisit=True))
                return request
        lanes, cutoff = open_lanes, PAST_ALL
        if any(lane.fair for lane in open_lanes):
            lanes, cutoff = self._shares.choose(open_lanes, wanted)
        if not (fair := lanes[0].fair):
            best = heapq.nsmallest(min(wanted, self._span) + 1, lanes, key=attrgetter("cursor"))
            second_suspect = [n for n, lane in enumerate(best) if lane.suspect][1:]
            count = min([wanted, self._span, *second_suspect])
            lanes, cutoff = best[:count], min(cutoff, best[count].cursor if count < len(best) else PAST_ALL)
        request = Request(wanted, lanes, [lane.cursor for lane in lanes], cutoff, prefetch, fair)
        for n, lane in enumerate(lanes):
            lane.asked = True
            if lane.gap and not fair:
                request.gaps[n] = lane.gap
        self._requests.append(request)
        return request

    def _open(self, now: float, has_room: Callable[[Lane], bool]) -> list[Lane]:
        """The lanes that may be claimed from now.

        A lane is left out if a limit has closed an earlier one of its family. Otherwise, if the limit lifted during
        the claim, its jobs would overtake more urgent ones.
        """
        open_lanes, closed = [], dict[tuple[str, str, str], bytes]()
        for lane in self._lanes.values():
            if lane.held_until <= now and has_room(lane):
                open_lanes.append(lane)
            elif lane.limited and not lane.times_locked:
                closed[lane.family] = min(lane.cursor, closed.get(lane.family, PAST_ALL))
        if not closed:
            return open_lanes
        return [lane for lane in open_lanes if lane.cursor < closed.get(lane.family, PAST_ALL)]

    def update(self, request: Request, answer: Answer, now: float) -> None:
        """Move the cursors and set the holds as the answer to a claim says."""
        self._requests.remove(request)
        if answer.cursors is None:  # the claim was not made
            for lane in request.lanes:
                lane.asked = False
            return
        if request.revisit:
            if answer.cursors != request.cursors:  # it has been claimed, by this node or another
                request.lanes[0].passed.revisit_at.pop(request.cursors[0], None)
            return
        served = {job["lane"] - 1 for job in answer.jobs}
        filled = len(answer.jobs) == request.wanted
        if not request.fair:
            self._span = 2 * len(served) - 1 if filled else min(4 * self._span, MAX_SPAN)
        cursors, gaps = after_claim(answer.cursors, request.gaps)
        for n, (lane, cursor, hold) in enumerate(zip(request.lanes, cursors, answer.holds, strict=False)):
            if self._lanes.get(lane.key) is not lane:  # the other claim in flight found it empty
                continue
            announced = lane.key in request.announced or lane.key in request.ranges
            if hold is None and not announced and request.found_locked(n, cursor, served):
                lane.held_until = now + grown(FIRST_PAUSE, 2, lane.times_locked, LONGEST_PAUSE)
                lane.times_locked += 1
            else:
                lane.held_until = now + (0 if request.holds_outdated else hold) if hold else 0
                lane.times_locked = 0
            lane.plenty, lane.asked = cursor is not None and n in served, False
            lane.drained = cursor is None and not filled
            lane.cursor, lane.gap = cursor or PAST_ALL, gaps.get(n)
            if lane.key in request.ranges:
                lane.include(*request.ranges[lane.key])
            if lane.key in request.announced:
                lane.include(request.announced[lane.key], PAST_ALL)
            if request.fair and not (lane.limits.fair or answer.has_turns or announced):
                lane.fair = False
            if lane.passed.revisit_at and (cursor is None or lane.fair or lane.passed.too_many_are_due(now)):
                self._expect_jobs(lane, *lane.passed.forget_all())
            elif (n in served or (lane.times_locked and not lane.gap)) and not request.fair and lane.cursor == cursor:
                # With only locked jobs left, passing them finds the gap behind them.
                created = (job["created_at"] for job in answer.jobs if job["lane"] == n + 1)
                lane.cursor = lane.passed.next_cursor(request.cursors[n], cursor, now, created)
            if lane.cursor is PAST_ALL:
                del self._lanes[lane.key]

    def all_held(self, now: float) -> bool:
        return all(lane.held_until > now for lane in self._lanes.values())

    def next_release(self, now: float) -> float:
        """Seconds until a held lane is worth asking for again."""
        return min((lane.held_until for lane in self._lanes.values() if lane.held_until > now), default=math.inf) - now
