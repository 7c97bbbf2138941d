"""A node's slots: which are free, which a claim has asked for, and the runs in the others."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from uuid import UUID

from bikesched._base.budget import LARGE, Budget
from bikesched._node.dispatch.lanes import Lane, Request
from bikesched._node.dispatch.prefetch import Prefetch
from bikesched._node.dispatch.runner import Runner
from bikesched._node.dispatch.suspects import Suspects
from bikesched._node.dispatch.worker_room import WorkerRoom
from bikesched._run.run import Run
from bikesched._store.dispatch import ClaimedJob

MAX_IN_FLIGHT = 2  # claims at once, so that Python runs one batch while PostgreSQL works on the other
MAX_BATCH = 500
PREFETCH_TIMEOUT = 0.1  # seconds that a prefetched job waits for a slot


class Slots:
    """Keeps count, so that a node never runs more than it may, in all or of one name.

    A claim usually reserves its slots. But short handlers would then leave them empty for much of the time. So a busy
    node also prefetches jobs for the slots that are about to be free. Jobs that get none in time are handed back.

    Attributes:
        runs: Each run from its claim until its outcome is stored. Its slot is free once the outcome is decided.
    """

    def __init__(
        self,
        runner: Runner,
        workers: WorkerRoom,
        count: int,
        on_outcome: Callable[[Run], None],
        on_room: Callable[[], None],
    ) -> None:
        self.free = count
        self.runs: dict[UUID, Run] = {}
        self.workers = workers
        self._count = count
        self._runner = runner
        self._on_outcome = workers.on_outcome = on_outcome
        self._loop = asyncio.get_running_loop()
        self._prefetch = Prefetch(count)
        self._running: dict[Run, object] = {}  # the runs that have a slot, with what `Runner.start` returned
        self._payloads = Budget[Run]()
        self._lent: set[Run] = set()  # runs that have given up their slot while they wait for a lock or memory
        self._returning: deque[tuple[Run, asyncio.Future[None]]] = deque()  # those of them that need a slot again
        self._on_room = on_room
        self._prefetching = 0  # jobs that prefetches in flight have asked for
        self._waiting: deque[Run] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._by_name: Counter[str] = Counter()  # slots in use or reserved, for names with a `slots` limit
        self.suspects = Suspects(on_room)
        self._claiming_suspect: Request | None = None  # no other claim goes beside it: its job may have to run alone

    def batch(self, prefetch: int) -> int:
        return min(math.ceil((self._count + prefetch) / MAX_IN_FLIGHT), MAX_BATCH)

    @property
    def has_backlog(self) -> bool:
        """Whether so many jobs wait for a slot that the next statement can wait for more outcomes."""
        return len(self._waiting) > self._prefetch.count // 2

    @property
    def have_memory(self) -> bool:
        """Whether the node may claim a job with a payload of any size."""
        return self._payloads.largest() is None

    def have_room_for(self, lane: Lane) -> bool:
        if self._claiming_suspect is not None:
            return False
        if (room := self.workers.room(lane.name, lane.limited)) is not None and room <= 0:
            return False
        if not lane.limited:
            return True
        if lane.suspect and not self.suspects.have_room:
            return False
        limits = lane.limits
        if lane.asked and (limits.concurrency or limits.rate or limits.group_rate):
            return False  # a second claim would only wait for the first one's lock, and other lanes with it
        return limits.slots is None or self._by_name[lane.name] < limits.slots

    def want(self, lanes: list[Lane], now: float) -> tuple[int, bool]:
        """How many jobs to claim from these lanes, and whether as a prefetch.

        A job that has passed a limit must start at once, so limited lanes are never prefetched.
        """
        self._prefetch.measure(now)
        if not (prefetch := self._prefetch.count) or any(lane.limited for lane in lanes):
            return min(self.free, self.batch(0)), False
        return min(self.free + prefetch - self._prefetching - len(self._waiting), self.batch(prefetch)), True

    def reserve(self, request: Request) -> None:
        self.workers.reserve(request)
        request.largest = self._payloads.largest()
        if request.prefetch:
            self._prefetching += request.wanted
            return
        self.free -= request.wanted
        for lane in request.lanes:
            if lane.suspect:
                self._claiming_suspect = request
            if (most := lane.limits.slots) is not None and lane.name not in request.rooms:
                room = request.rooms[lane.name] = min(most - self._by_name[lane.name], request.wanted)
                self._by_name[lane.name] += room

    def fill(self, request: Request, jobs: list[ClaimedJob]) -> list[Run]:
        """Start the jobs that the request has claimed, and free the rest of the slots that it had reserved."""
        if request.rooms:
            self._by_name.subtract(request.rooms)
        if self._claiming_suspect is request:
            self._claiming_suspect = None
        runs, superseded = self._runner.create(jobs, request.lanes, self._free_slot), []
        self.workers.fill(request, runs)
        for run in runs:
            if (earlier := self.runs.setdefault(run.id, run)) is not run:
                superseded.append(earlier)
                self.runs[run.id] = run
            if (size := len(run.claim["payload"])) > LARGE:
                self._payloads.hold(run, size)
        for run in runs if request.limited else ():
            lane = request.lanes[run.claim["lane"] - 1]
            if lane.limits.slots is not None:
                self._by_name[lane.name] += 1
            if lane.suspect:
                self.suspects.add(run)
        if request.prefetch:
            self._prefetching -= request.wanted
            self._waiting += runs
        else:
            self.free += request.wanted
            self._waiting.extendleft(reversed(runs))
        self._start_waiting()
        for earlier in superseded:
            earlier.hand_back()
        if self._waiting and self._timer is None:
            self._hand_back_overdue()
        return runs

    def forget(self, stored: list[Run]) -> None:
        for run in stored:
            run.let_go()
            if self._payloads.held:
                self._payloads.release(run)
            if self.runs.get(run.id) is run:
                del self.runs[run.id]
        self.suspects.remove(stored)  # until its outcome is stored, another suspect's crash would count against a run

    @asynccontextmanager
    async def lend(self, job_id: UUID) -> AsyncIterator[None]:
        """Let other jobs use this one's slot while it waits for a lock or memory. Leaving waits for one again."""
        if (run := self.runs.get(job_id)) is None or run not in self._running:
            yield
            return
        if run not in self._lent:
            self._lent.add(run)
            self.free += 1
            self._start_waiting()
            self._on_room()
        try:
            yield
        finally:
            self._returning.append((run, returned := self._loop.create_future()))
            self._start_waiting()
        if run.outcome is None:
            await returned

    def hand_back_waiting(self) -> None:
        while self._waiting:
            self._waiting[0].hand_back()

    def hand_back_all(self) -> None:
        self.hand_back_waiting()
        for run in list(self.runs.values()):
            run.hand_back()

    def abandon_all(self) -> None:
        for run in list(self._running):
            run.abandon()

    def _start_waiting(self) -> None:
        while self._returning and (self.free or self._returning[0][0] not in self._lent):
            run, returned = self._returning.popleft()
            if run in self._lent:
                self._lent.remove(run)
                self.free -= 1
            if not returned.done():
                returned.set_result(None)
        while self._waiting and self.free:
            run = self._waiting.popleft()
            self.free -= 1
            self._running[run] = self._runner.start(run)

    def _hand_back_overdue(self) -> None:
        self._timer = None
        if not self._waiting:
            return
        if (left := self._waiting[0].claimed + PREFETCH_TIMEOUT - time.monotonic()) > 0:
            self._timer = self._loop.call_later(left, self._hand_back_overdue)
        else:
            self.hand_back_waiting()

    def _free_slot(self, run: Run) -> None:
        if self._running.pop(run, None) is None:
            self._waiting.remove(run)
        elif run in self._lent:
            self._lent.remove(run)
        else:
            self.free += 1
            # Slow handlers that happen to end together do not mean that more slots will be free soon.
            self._prefetch.ended += run.took < PREFETCH_TIMEOUT / 2
            self._start_waiting()
        if run.handler.limits.slots is not None:
            self._by_name[run.handler.job.name] -= 1
        if self.workers.runs:
            self.workers.end(run)
        else:
            self._on_outcome(run)
