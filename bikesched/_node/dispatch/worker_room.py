"""Keeps a node from claiming jobs for which it has no thread or process, so that other nodes can run them."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from bikesched._model.limits import NO_LIMITS
from bikesched._node.dispatch.lanes import Request
from bikesched._node.dispatch.prefetch import Prefetch
from bikesched._run.node_context import NodeContext
from bikesched._run.run import Run
from bikesched._run.workers.capacity import Capacity

SHORT_RUN = 0.05  # seconds; also how far ahead such runs are prefetched, and the longest that an outcome is held back


class WorkerRoom:
    """A plain `def` handler is known to need a worker. An async one is taken to, if its steps have lately had to wait.

    The count need not be exact: `Capacity` enforces the bound, and a job that waits long for it is released.

    Workers end their jobs one by one, and a statement for each would cost more than a short job does. So while plenty
    of jobs wait for a worker, outcomes are held back for a moment, and no more jobs are claimed.
    """

    def __init__(self, context: NodeContext, slots: int, on_room: Callable[[], None]) -> None:
        self.runs: dict[Run, Capacity] = {}  # those that need a worker, from their claim to their outcome
        self._handlers = context.handlers
        self._threads, self._processes = context.executor.threads.capacity, context.executor.processes.capacity
        capacities = [capacity for capacity in (self._threads, self._processes) if capacity is not None]
        self._prefetch = {capacity: Prefetch(slots, smallest=1, horizon=SHORT_RUN) for capacity in capacities}
        self._handler_runs: Counter[Capacity] = Counter()  # of plain `def` handlers, which may yet have to ask
        self._reserved: dict[Request, Counter[Capacity]] = {}
        self.on_outcome: Callable[[Run], None] = lambda run: None
        self._held: list[Run] = []
        self._hold_timer: asyncio.TimerHandle | None = None
        for capacity in capacities:
            capacity.on_room = on_room

    def room(self, name: str, limited: bool = False) -> int | None:
        """How many more jobs of that name to claim, or None for any number. Short jobs are prefetched."""
        if (capacity := self._needed_by(name)) is None:
            return None
        room = min(capacity.free, capacity.size - self._handler_runs[capacity])
        (prefetch := self._prefetch[capacity]).measure(time.monotonic())
        if self._has_plenty(capacity):
            return 0
        return room + (0 if limited else prefetch.count) - self._being_claimed(capacity)

    def reserve(self, request: Request) -> None:
        """Narrow the request to the room that there is."""
        rooms: Counter[Capacity] = Counter()
        for lane in request.lanes:
            if (capacity := self._needed_by(lane.name)) is not None:
                room = max(min(self.room(lane.name, lane.limited) or 0, request.wanted), 1)
                request.worker_rooms[lane.name], rooms[capacity] = room, max(room, rooms[capacity])
        if rooms:
            self._reserved[request] = rooms
            if all(lane.name in request.worker_rooms for lane in request.lanes):
                request.wanted = min(request.wanted, rooms.total())

    def fill(self, request: Request, runs: list[Run]) -> None:
        for run in runs if self._reserved.pop(request, None) else ():
            if (capacity := self._needed_by(run.handler.job.name)) is not None:
                self.runs[run] = capacity
                self._handler_runs[capacity] += run.handler.mode != "loop"
        if self._held and not any(map(self._has_plenty, self._prefetch)):
            self._pass_on_held()

    def end(self, run: Run) -> None:
        """Pass the run's outcome on, now or with the next few."""
        if (capacity := self.runs.pop(run, None)) is None:
            self.on_outcome(run)
            return
        # Its time includes its wait for a worker, which grows with the number of runs that share them.
        short = SHORT_RUN * max(self._handler_runs[capacity] / capacity.size, 1)
        self._prefetch[capacity].ended += run.started is not None and run.took < short
        self._handler_runs[capacity] -= run.handler.mode != "loop"
        self._held.append(run)
        if not self._has_plenty(capacity) or run.handler.limits != NO_LIMITS:
            self._pass_on_held()
        elif self._hold_timer is None:
            self._hold_timer = asyncio.get_running_loop().call_later(SHORT_RUN, self._pass_on_held)

    def _has_plenty(self, capacity: Capacity) -> bool:
        runs = self._handler_runs[capacity] + self._being_claimed(capacity)
        return runs > capacity.size + self._prefetch[capacity].count // 2

    def _being_claimed(self, capacity: Capacity) -> int:
        return sum(rooms[capacity] for rooms in self._reserved.values())

    def _pass_on_held(self) -> None:
        if self._hold_timer is not None:
            self._hold_timer.cancel()
        held, self._held, self._hold_timer = self._held, [], None
        for run in held:
            self.on_outcome(run)

    def _needed_by(self, name: str) -> Capacity | None:
        mode, threads = self._handlers[name].mode, self._threads
        if mode == "process" or name in self._processes.wanted_by:
            return self._processes
        return threads if threads is not None and (mode == "thread" or name in threads.wanted_by) else None
