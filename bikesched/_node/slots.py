"""A node's slots: which are free, which a claim has asked for, and the runs in the others."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from uuid import UUID

import asyncpg

from bikesched._base.tasks import spawn
from bikesched._node.lanes import Lane, Request
from bikesched._node.pace import Pace
from bikesched._run.node_context import NodeContext
from bikesched._run.run import Run
from bikesched._run.unwind import Unwinding

WIDTH = 2  # claims at once, so that Python runs one batch while PostgreSQL works on the other
MAX_BATCH = 500
PATIENCE = 0.1  # seconds that a job which was claimed ahead waits for a slot


class Slots:
    """Keeps count, so that a node never runs more than it may, in all or of one name.

    A claim usually reserves its slots. But short handlers would then leave them empty for much of the time. So a busy
    node also claims *ahead*, for the slots that are about to be free. Jobs that get none in time are handed back.

    Attributes:
        runs: From the claim until the outcome is stored. A slot is free sooner: when the outcome is decided.
    """

    def __init__(self, context: NodeContext, count: int, on_outcome: Callable[[Run], None]) -> None:
        self.free = count
        self.runs: dict[UUID, Run] = {}
        self._count = count
        self._context = context
        self._on_outcome = on_outcome
        self._loop = asyncio.get_running_loop()
        self._pace = Pace(count)
        self._tasks: dict[Run, asyncio.Task[None]] = {}
        self._asked_ahead = 0
        self._waiting: deque[Run] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._by_name: Counter[str] = Counter()  # in use or asked for, of the names that have `slots`
        self._suspect: Run | Request | None = None  # repeat suspects of a crash run one at a time

    def batch(self, ahead: int) -> int:
        return min(math.ceil((self._count + ahead) / WIDTH), MAX_BATCH)

    @property
    def stocked(self) -> bool:
        """Whether so many jobs wait for a slot that the next exchange can wait for more outcomes."""
        return len(self._waiting) > self._pace.ahead // 2

    def have_room_for(self, lane: Lane) -> bool:
        if not lane.limited:
            return True
        if lane.suspect and self._suspect is not None:
            return False
        limits = lane.limits
        if lane.asked and (limits.concurrency or limits.rate or limits.group_rate):
            return False  # a second claim would only wait for the first one's lock, and other lanes with it
        return limits.slots is None or self._by_name[lane.name] < limits.slots

    def want(self, lanes: list[Lane], now: float) -> tuple[int, bool]:
        """How many jobs to claim from these lanes, and whether ahead. What a limit has let in must start at once."""
        self._pace.measure(now)
        if not (ahead := self._pace.ahead) or any(lane.limited for lane in lanes):
            return min(self.free, self.batch(0)), False
        return min(self.free + ahead - self._asked_ahead - len(self._waiting), self.batch(ahead)), True

    def reserve(self, request: Request) -> None:
        if request.ahead:
            self._asked_ahead += request.wanted
            return
        self.free -= request.wanted
        for lane in request.lanes:
            if lane.suspect:
                self._suspect = request
            if (most := lane.limits.slots) is not None and lane.name not in request.rooms:
                room = request.rooms[lane.name] = min(most - self._by_name[lane.name], request.wanted)
                self._by_name[lane.name] += room

    def fill(self, request: Request, claims: Sequence[asyncpg.Record]) -> list[Run]:
        """Start what the request has brought, and give back the rest of what it had reserved."""
        if request.rooms:
            self._by_name.subtract(request.rooms)
        if self._suspect is request:
            self._suspect = None
        context, vacate, runs, superseded = self._context, self._vacate, [], []
        for claim in claims:
            lane = request.lanes[claim["lane"] - 1]
            run = (Unwinding if claim["fate"] else Run)(context, context.handlers[lane.name], claim, lane.queue, vacate)
            if (earlier := self.runs.setdefault(run.id, run)) is not run:
                superseded.append(earlier)
                self.runs[run.id] = run
            if lane.limits.slots is not None:
                self._by_name[lane.name] += 1
            if lane.suspect:
                self._suspect = run
            runs.append(run)
        if request.ahead:
            self._asked_ahead -= request.wanted
            self._waiting += runs
        else:
            self.free += request.wanted
            self._waiting.extendleft(reversed(runs))
        self._seat()
        for earlier in superseded:
            earlier.hand_back()
        if self._waiting and self._timer is None:
            self._hand_back_impatient()
        return runs

    def forget(self, stored: list[Run]) -> None:
        for run in stored:
            run.let_go()
            if self.runs.get(run.id) is run:
                del self.runs[run.id]
            if self._suspect is run:  # only now can the next suspect's crash no longer be blamed on it
                self._suspect = None

    def hand_back_waiting(self) -> None:
        while self._waiting:
            self._waiting[0].hand_back()

    def hand_back_all(self) -> None:
        self.hand_back_waiting()
        for run in list(self.runs.values()):
            run.hand_back()

    def abandon_all(self) -> None:
        for run in list(self._tasks):
            run.abandon()

    def _seat(self) -> None:
        while self._waiting and self.free:
            run = self._waiting.popleft()
            self.free -= 1
            self._tasks[run] = spawn(run.main(), self._context.variables.copy())

    def _hand_back_impatient(self) -> None:
        self._timer = None
        if not self._waiting:
            return
        if (left := self._waiting[0].claimed + PATIENCE - time.monotonic()) > 0:
            self._timer = self._loop.call_later(left, self._hand_back_impatient)
        else:
            self.hand_back_waiting()

    def _vacate(self, run: Run) -> None:
        if self._tasks.pop(run, None) is None:
            self._waiting.remove(run)
        else:
            self.free += 1
            self._pace.ended += run.took < PATIENCE / 2  # slow ones that end together promise nothing
            self._seat()
        if run.handler.limits.slots is not None:
            self._by_name[run.handler.job.name] -= 1
        self._on_outcome(run)
