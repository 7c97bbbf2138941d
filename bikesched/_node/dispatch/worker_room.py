"""Keeps a node from claiming jobs for which it has no thread or process, so that other nodes can run them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable

from bikesched._node.dispatch.lanes import Request
from bikesched._node.dispatch.prefetch import Prefetch
from bikesched._run.node_context import NodeContext
from bikesched._run.run import Run
from bikesched._run.workers.capacity import Capacity

SHORT_RUN = 0.05  # seconds


class WorkerRoom:
    """A plain `def` handler is known to need a worker. An async one is taken to, if its steps have lately had to wait.

    The count need not be exact: `Capacity` enforces the bound, and a job that waits long for it is released.
    """

    def __init__(self, context: NodeContext, slots: int, on_room: Callable[[], None]) -> None:
        self.runs: dict[Run, Capacity] = {}  # those that need a worker, from their claim to their outcome
        self._handlers = context.handlers
        self._threads, self._processes = context.executor.threads.capacity, context.executor.processes.capacity
        capacities = [capacity for capacity in (self._threads, self._processes) if capacity is not None]
        self._prefetch = {capacity: Prefetch(slots, smallest=1) for capacity in capacities}
        self._handler_runs: Counter[Capacity] = Counter()  # of plain `def` handlers, which may yet have to ask
        self._reserved: dict[Request, Counter[Capacity]] = {}
        for capacity in capacities:
            capacity.on_room = on_room

    def room(self, name: str, limited: bool = False) -> int | None:
        """How many more jobs of that name to claim, or None for any number. Short jobs are prefetched."""
        if (capacity := self._needed_by(name)) is None:
            return None
        room = min(capacity.free, capacity.size - self._handler_runs[capacity])
        (prefetch := self._prefetch[capacity]).measure(time.monotonic())
        return room + (0 if limited else prefetch.count) - sum(each[capacity] for each in self._reserved.values())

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

    def end(self, run: Run) -> None:
        if (capacity := self.runs.pop(run, None)) is not None:
            self._handler_runs[capacity] -= run.handler.mode != "loop"
            self._prefetch[capacity].ended += run.started is not None and run.took < SHORT_RUN

    def _needed_by(self, name: str) -> Capacity | None:
        mode, threads = self._handlers[name].mode, self._threads
        if mode == "process" or name in self._processes.wanted_by:
            return self._processes
        return threads if threads is not None and (mode == "thread" or name in threads.wanted_by) else None
