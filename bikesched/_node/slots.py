"""A node's slots: which are free, which a claim has asked for, and the runs in the others."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from uuid import UUID

import asyncpg

from bikesched._model.limits import NO_LIMITS
from bikesched._node.lanes import Lane, Request
from bikesched._run.host import Host
from bikesched._run.run import Run
from bikesched._run.unwind import Unwinding

LARGE = 16
MAX_BATCH = 500


class Slots:
    """Keeps count, so that a node never runs more than it may, in all or of one name.

    A claim usually reserves its slots. But handlers that end sooner than a claim is answered would leave them empty
    most of the time. So while that lasts, claims are made on trust, each for all of the slots. If the slots turn out
    to be taken after all, the jobs that find none are handed back unstarted.

    Attributes:
        runs: From the claim until the outcome is stored. A slot is free sooner: when the outcome is decided.
    """

    def __init__(self, host: Host, count: int, on_outcome: Callable[[Run], None]) -> None:
        self.free = count
        self._count = count
        self.quick = False  # the last claim was large, and found that all handlers before it had ended
        self.runs: dict[UUID, Run] = {}
        self._host = host
        self._on_outcome = on_outcome
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[Run, asyncio.Task[None]] = {}
        self._by_name: Counter[str] = Counter()  # in use or asked for, of the names that have `slots`
        self._suspect: Run | Request | None = None  # repeat suspects of a crash run one at a time

    def have_room_for(self, lane: Lane) -> bool:
        if lane.suspect and self._suspect is not None:
            return False
        limits = self._host.handlers[lane.name].limits
        if lane.asked and (limits.concurrency or limits.rate or limits.group_rate):
            return False  # a second claim would only wait for the first one's lock, and other lanes with it
        return limits.slots is None or self._by_name[lane.name] < limits.slots

    def reserve(self, request: Request) -> None:
        if self.quick and self.free == self._count and all(map(self._unlimited, request.lanes)):
            request.on_trust, request.wanted = True, max(request.wanted, min(self._count, MAX_BATCH))
            return
        self.free -= request.wanted
        for lane in request.lanes:
            if lane.suspect:
                self._suspect = request
            if (most := self._host.handlers[lane.name].limits.slots) is not None and lane.name not in request.rooms:
                room = request.rooms[lane.name] = min(most - self._by_name[lane.name], request.wanted)
                self._by_name[lane.name] += room

    def fill(self, request: Request, claims: Sequence[asyncpg.Record]) -> list[Run]:
        """Start what the request has brought, and give back the rest of what it had reserved."""
        self.quick = len(claims) == request.wanted >= LARGE and not self._tasks
        self.free += (0 if request.on_trust else request.wanted) - len(claims)
        if request.rooms:
            self._by_name.subtract(request.rooms)
        if self._suspect is request:
            self._suspect = None
        host, vacate, started = self._host, self._vacate, []
        for claim in claims:
            lane = request.lanes[claim["lane"] - 1]
            run = (Unwinding if claim["fate"] else Run)(host, host.handlers[lane.name], claim, lane.queue, vacate)
            if (earlier := self.runs.setdefault(run.id, run)) is not run:
                earlier.hand_back()
                self.runs[run.id] = run
            self._tasks[run] = self._loop.create_task(run.main())
            if request.rooms and lane.name in request.rooms:
                self._by_name[lane.name] += 1
            if lane.suspect:
                self._suspect = run
            started.append(run)
        for run in started[len(started) + min(self.free, 0) :]:
            run.hand_back()
        return started

    def forget(self, stored: list[Run]) -> None:
        for run in stored:
            run.let_go()
            if self.runs.get(run.id) is run:
                del self.runs[run.id]
            if self._suspect is run:  # only now can the next suspect's crash no longer be blamed on it
                self._suspect = None

    def hand_back_all(self) -> None:
        for run in list(self.runs.values()):
            run.hand_back()

    def abandon_all(self) -> None:
        for run in list(self._tasks):
            run.abandon()

    def _unlimited(self, lane: Lane) -> bool:
        return not lane.suspect and self._host.handlers[lane.name].limits == NO_LIMITS

    def _vacate(self, run: Run) -> None:
        del self._tasks[run]
        self.free += 1
        if run.handler.limits.slots is not None:
            self._by_name[run.handler.job.name] -= 1
        run.ended = time.monotonic()
        self._on_outcome(run)
