"""Keeping the slots full: each exchange stores the outcomes that are ready and claims jobs for the free slots."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from uuid import UUID

import asyncpg

from bikesched._model.settings import Settings
from bikesched._node.heartbeat import Heartbeat
from bikesched._node.lanes import Lane, Lanes, Request
from bikesched._node.reports import Reports
from bikesched._run.host import Host
from bikesched._run.run import Run
from bikesched._run.unwind import Unwinding
from bikesched._store.batcher import MAX_WEIGHT
from bikesched._store.exchange import Claim, Finished, exchange
from bikesched._store.session import Session

logger = logging.getLogger("bikesched")

WIDTH = 2  # exchanges at once, so that Python runs one batch while PostgreSQL works on the other
MAX_BATCH = 500


class Dispatcher:
    def __init__(self, host: Host, settings: Settings, node_id: UUID, heartbeat: Heartbeat, reports: Reports) -> None:
        self.lanes = Lanes(
            lambda name, queue: name in host.handlers and (not settings.queues or queue in settings.queues)
        )
        self.runs: dict[UUID, Run] = {}  # from the claim until the outcome is stored
        self.exchanges: set[asyncio.Task[None]] = set()
        self.after_outcomes: Callable[[list[Run]], None] = lambda runs: None
        self.after_doubt: Callable[[], None] = lambda: None
        self._host = host
        self._settings = settings
        self._node_id = node_id
        self._heartbeat = heartbeat
        self._reports = reports
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._free = settings.slots
        self._batch = min(math.ceil(settings.slots / WIDTH), MAX_BATCH)
        self._by_name: Counter[str] = Counter()  # slots in use or asked for, of the names that have `slots`
        self._suspect: Run | Request | None = None
        self._tasks: dict[Run, asyncio.Task[None]] = {}
        self._finished: list[Run] = []
        self._cancelled_early: set[UUID] = set()
        self._waking = False
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._idle = asyncio.Event()

    def wake(self) -> None:
        if not self._waking and len(self.exchanges) < WIDTH:
            self._waking = True
            self._loop.call_soon(self._dispatch, context=self._context)

    def cancel(self, job_ids: Iterable[UUID]) -> None:
        for job_id in job_ids:
            if (run := self.runs.get(job_id)) is not None:
                run.cancel()
            elif self.exchanges:  # the news may have outrun the answer to the claim
                self._cancelled_early.add(job_id)

    def hand_back_all(self) -> None:
        for run in list(self.runs.values()):
            run.hand_back()

    async def drained(self, timeout: float) -> bool:
        """Wait until every outcome is stored. Returns False if that takes longer than `timeout`."""
        try:
            async with asyncio.timeout(timeout):
                while self.runs or self.exchanges:
                    self._idle.clear()
                    await self._idle.wait()
        except TimeoutError:
            return False
        return True

    def abandon_handlers(self) -> None:
        for run in list(self._tasks):
            run.abandon()

    def close(self) -> None:
        self._closed = True
        self.hand_back_all()
        self.abandon_handlers()
        for pending in (*self.exchanges, self._timer):
            if pending is not None:
                pending.cancel()

    def _dispatch(self) -> None:
        self._waking = False
        while len(self.exchanges) < WIDTH and not self._closed:
            finished, request = self._take_finished(), self._request()
            if not finished and request is None:
                self._wait_for_held_lanes()
                break
            self.exchanges.add(self._loop.create_task(self._exchange(finished, request)))
        if not self.exchanges:
            self._cancelled_early.clear()
            self._idle.set()

    def _take_finished(self) -> list[Run]:
        count = weight = 0
        for run in self._finished[: self._batch if len(self.exchanges) + 1 < WIDTH else MAX_BATCH]:
            count += 1
            if (weight := weight + len((run.outcome and run.outcome.result) or "")) > MAX_WEIGHT:
                break
        finished, self._finished = self._finished[:count], self._finished[count:]
        if finished:  # what they free under a limit can be claimed in the same commit
            self.lanes.release(run.handler.job.name for run in finished if run.handler.limits.concurrency)
        return finished

    def _request(self) -> Request | None:
        if self._host.stopping or not self._heartbeat.lease_holds():
            return None
        request = self.lanes.request(min(self._free, self._batch), time.monotonic(), self._has_room)
        if request is not None:
            self._free -= request.wanted
            if any(lane.suspect for lane in request.lanes):
                self._suspect = request
            for name in {lane.name for lane in request.lanes}:
                if (slots := self._host.handlers[name].limits.slots) is not None:
                    request.rooms[name] = min(slots - self._by_name[name], request.wanted)
            self._by_name.update(request.rooms)
        return request

    def _has_room(self, lane: Lane) -> bool:
        if lane.suspect and self._suspect is not None:
            return False
        limits = self._host.handlers[lane.name].limits
        if lane.asked and (limits.concurrency or limits.rate or limits.group_rate):
            return False  # a second claim would only wait for the first one's lock, and other lanes with it
        return limits.slots is None or self._by_name[lane.name] < limits.slots

    def _wait_for_held_lanes(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if (seconds := self.lanes.next_release(time.monotonic())) < 86400:
            self._timer = self._loop.call_later(seconds + 0.001, self.wake)

    async def _exchange(self, finished: list[Run], request: Request | None) -> None:
        outcomes = [self._reports.describe(run) for run in finished]
        claim = None if request is None else Claim(
            request.wanted, [lane.key for lane in request.lanes], request.heads, request.cutoff,
            [request.rooms.get(lane.name) for lane in request.lanes],
        )  # fmt: skip
        try:
            rows, in_doubt = await self._send(outcomes, claim)
            if request is not None:
                self._start(request, rows)
            if finished:
                self._forget(finished, rows[-1], in_doubt)
            if in_doubt:
                self.after_doubt()
        finally:
            self.exchanges.discard(asyncio.current_task())
        # After the handlers that were just started have had their first turn, so that quick ones go in one batch.
        self.wake()

    async def _send(self, outcomes: list[Finished], claim: Claim | None) -> tuple[list[asyncpg.Record], bool]:
        """Never gives up: these outcomes are work that has been done."""
        in_doubt = False

        async def send(session: Session) -> list[asyncpg.Record]:
            nonlocal in_doubt
            in_doubt = in_doubt or session.resent
            may_claim = not self._host.stopping and self._heartbeat.lease_holds()
            return await exchange(
                session, self._node_id, self._settings.history, outcomes, claim if may_claim else None
            )

        while True:
            try:
                return await self._host.database.for_engine.run(send), in_doubt
            except Exception as error:
                logger.error("cannot store outcomes or claim jobs, and will try again: %s", error)
                in_doubt = True
                await asyncio.sleep(1)

    def _start(self, request: Request, rows: list[asyncpg.Record]) -> None:
        *claims, summary = rows
        self._free += request.wanted - len(claims)
        self._by_name.subtract(request.rooms)
        if self._suspect is request:
            self._suspect = None
        served = set()
        host, usable = self._host, not self._host.stopping and self._heartbeat.lease_holds()
        for claim in claims:
            served.add(n := claim["lane"] - 1)
            lane = request.lanes[n]
            run = (Unwinding if claim["fate"] else Run)(host, host.handlers[lane.name], claim, lane.queue, self._report)
            if (earlier := self.runs.get(run.id)) is not None:
                earlier.hand_back()
            self.runs[run.id] = run
            self._tasks[run] = self._loop.create_task(run.main(), context=self._context.copy())
            if request.rooms and lane.name in request.rooms:
                self._by_name[lane.name] += 1
            if lane.suspect:
                self._suspect = run
            if not usable:
                run.hand_back()
            elif self._cancelled_early and run.id in self._cancelled_early:
                run.cancel()
            self._reports.started(run)
        if summary["heads"] is None:
            self.lanes.withdraw(request)
        else:
            self.lanes.answer(request, summary["heads"], summary["holds"], served, len(claims), time.monotonic())

    def _report(self, run: Run) -> None:
        del self._tasks[run]
        self._free += 1
        if run.handler.limits.slots is not None:
            self._by_name[run.handler.job.name] -= 1
        run.ended = time.monotonic()
        self._finished.append(run)
        self.wake()

    def _forget(self, finished: list[Run], summary: asyncpg.Record, in_doubt: bool) -> None:
        for run in finished:
            if self.runs.get(run.id) is run:
                del self.runs[run.id]
            if self._suspect is run:  # only now can the next suspect's crash no longer be blamed on it
                self._suspect = None
        self._reports.ended(finished, summary["lost"] or (), summary["overruled"] or (), in_doubt)
        self.after_outcomes(finished)
