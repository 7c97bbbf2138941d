"""Keeping the slots full: each exchange stores the outcomes that are ready and claims jobs for the free slots."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from uuid import UUID

import asyncpg

from bikesched._model.drafts import NewJobs
from bikesched._model.limits import Limits
from bikesched._model.settings import Settings
from bikesched._node.heartbeat import Heartbeat
from bikesched._node.lanes import Lane, Lanes, Request
from bikesched._node.reports import Reports
from bikesched._run.host import Host
from bikesched._run.run import Run
from bikesched._run.unwind import Unwinding
from bikesched._store.batcher import MAX_WEIGHT
from bikesched._store.exchange import PAST_ALL, Claim, Finished, exchange, insert_and_claim
from bikesched._store.inserts import Holders
from bikesched._store.session import Session

logger = logging.getLogger("bikesched")

CLAIMS = 2  # at once, so that Python runs one batch while PostgreSQL claims the other
FEW = 16
MAX_BATCH = 500
NO_LIMITS = Limits()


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
        self._batch = min(math.ceil(settings.slots / CLAIMS), MAX_BATCH)
        self._by_name: Counter[str] = Counter()  # slots in use or asked for, of the names that have `slots`
        self._suspect: Run | Request | None = None
        self._tasks: dict[Run, asyncio.Task[None]] = {}
        self._finished: list[Run] = []
        self._turns: dict[Run, str] = {}  # the lane of each run that holds a group's turn
        self._claims = 0
        self._reporting = False  # an exchange that only stores outcomes is under way
        self._frees_room = False  # one of the finished runs counts against a concurrency
        self._waking = False
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._idle = asyncio.Event()

    def wake(self) -> None:
        if not self._waking:
            self._waking = True
            self._loop.call_soon(self._dispatch, context=self._context)

    def cancel(self, job_id: UUID) -> None:
        def interrupt(_: object = None) -> None:
            if (run := self.runs.get(job_id)) is not None:
                run.cancel()

        interrupt()
        for under_way in self.exchanges:  # the news may have outrun the answer to the claim
            under_way.add_done_callback(interrupt)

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

    def insert_and_claim(self, session: Session, jobs: NewJobs) -> Awaitable[Holders] | None:
        """An idle node takes the jobs that it schedules in the commit that stores them. None if it cannot."""
        first, count = jobs.options[0], len(jobs.ids)
        if self.exchanges or count > min(self._free, len(jobs.payloads)) or session.resent or not self._may_claim():
            return None
        if first.queue is None or not self.lanes.works_on(first.name, first.queue) or jobs.options.count(first) < count:
            return None
        held = (
            first.delay
            or first.at
            or first.group
            or first.unique_key
            or self._host.handlers[first.name].limits != NO_LIMITS
        )
        if held or not self.lanes.all_held(time.monotonic()):
            return None
        return self._insert_and_claim(session, jobs, Lane("", first.name, first.queue, False, PAST_ALL))

    async def _insert_and_claim(self, session: Session, jobs: NewJobs, lane: Lane) -> Holders:
        async def start() -> None:
            await answered.wait()
            self._start([lane], rows[:-1], len(jobs.ids), lease)

        rows: list[asyncpg.Record] = []
        lease = self._heartbeat.lease
        self._free -= len(jobs.ids)
        answered = asyncio.Event()
        self._launch(start())  # an exchange until the runs exist, or recovery would take these jobs for strays
        try:
            rows = await insert_and_claim(session, self._node_id, self._settings.history, jobs)
            holders: Holders = rows[-1]["holders"]
            return holders
        except BaseException:
            self.after_doubt()
            raise
        finally:
            answered.set()

    def _dispatch(self) -> None:
        self._waking = False
        now = time.monotonic()  # once: a hold that ended between two readings would be neither asked for nor waited for
        while not self._closed:
            # A few outcomes ride with a claim and save a commit. Many would keep the slots empty for longer, unless
            # they are piling up, or the claim is for the room that they leave.
            ride = not FEW < len(self._finished) < self._settings.slots + FEW or self._frees_room
            if self._frees_room:
                self.lanes.release(run.handler.job.name for run in self._finished if run.handler.limits.concurrency)
            if self._claims < CLAIMS and (request := self._request(now)) is not None:
                self._launch(self._exchange(self._take_finished() if ride else [], request))
                self._claims += 1
            elif self._finished and not self._reporting:
                self._launch(self._exchange(self._take_finished(), None))
                self._reporting = True
            else:
                self._wait_for_held_lanes(now)
                break
        if not self.exchanges:
            self._idle.set()

    def _launch(self, exchange: Coroutine[None, None, None]) -> None:
        self.exchanges.add(task := self._loop.create_task(exchange))
        task.add_done_callback(self._landed, context=self._context)

    def _landed(self, task: asyncio.Task[None]) -> None:
        """By now the handlers that it started have had their first turn, so the quick ones go in one batch."""
        self.exchanges.discard(task)
        self._dispatch()

    def _take_finished(self) -> list[Run]:
        count = weight = 0
        for run in self._finished[:MAX_BATCH]:
            count += 1
            if (weight := weight + len((run.outcome and run.outcome.result) or "")) > MAX_WEIGHT:
                break
        finished, self._finished = self._finished[:count], self._finished[count:]
        self._frees_room = self._frees_room and bool(self._finished)
        return finished

    def _may_claim(self) -> bool:
        return not self._host.stopping and self._heartbeat.lease_holds()

    def _request(self, now: float) -> Request | None:
        if not self._may_claim():
            return None
        request = self.lanes.request(min(self._free, self._batch), now, self._has_room)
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

    def _wait_for_held_lanes(self, now: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if (seconds := self.lanes.next_release(now)) < 86400:
            self._timer = self._loop.call_later(seconds + 0.001, self.wake)

    async def _exchange(self, finished: list[Run], request: Request | None) -> None:
        outcomes = [self._reports.describe(run) for run in finished]
        passing = [run.id for run in finished if self._turns.pop(run, None)] if self._turns else None
        claim = None if request is None else Claim(
            request.wanted, [lane.key for lane in request.lanes], request.heads, request.cutoff,
            [request.rooms.get(lane.name) for lane in request.lanes], passing or None,
        )  # fmt: skip
        lease = self._heartbeat.lease
        rows, in_doubt = await self._send(outcomes, claim)
        if request is None:
            self._reporting = False
        else:
            self._claims -= 1
            self._answer(request, rows, lease)
        if finished:
            self._forget(finished, rows[-1], in_doubt)
        if in_doubt:
            self.after_doubt()

    async def _send(self, outcomes: list[Finished], claim: Claim | None) -> tuple[list[asyncpg.Record], bool]:
        """Never gives up: these outcomes are work that has been done."""
        in_doubt = False

        async def send(session: Session) -> list[asyncpg.Record]:
            nonlocal in_doubt
            in_doubt = in_doubt or session.resent
            still_wanted = claim if self._may_claim() else None
            return await exchange(session, self._node_id, self._settings.history, outcomes, still_wanted)

        while True:
            try:
                return await self._host.database.for_engine.run(send), in_doubt
            except Exception as error:
                logger.error("cannot store outcomes or claim jobs, and will try again: %s", error)
                in_doubt = True
                await asyncio.sleep(1)

    def _answer(self, request: Request, rows: list[asyncpg.Record], lease: int) -> None:
        *claims, summary = rows
        self._by_name.subtract(request.rooms)
        if self._suspect is request:
            self._suspect = None
        self._start(request.lanes, claims, request.wanted, lease)
        if summary["heads"] is None:
            self.lanes.withdraw(request)
        else:
            served = {claim["lane"] - 1 for claim in claims}
            self.lanes.answer(request, summary["heads"], summary["holds"], served, len(claims), time.monotonic())

    def _start(self, lanes: list[Lane], claims: list[asyncpg.Record], wanted: int, lease: int) -> None:
        self._free += wanted - len(claims)
        host, usable = self._host, self._may_claim() and lease == self._heartbeat.lease
        for claim in claims:
            lane = lanes[claim["lane"] - 1]
            run = (Unwinding if claim["fate"] else Run)(host, host.handlers[lane.name], claim, lane.queue, self._report)
            if (earlier := self.runs.get(run.id)) is not None:
                earlier.hand_back()
            self.runs[run.id] = run
            self._tasks[run] = self._loop.create_task(run.main(), context=self._context.copy())
            if run.handler.limits.slots is not None:
                self._by_name[lane.name] += 1
            if run.handler.limits.group_concurrency and claim["group_key"]:
                self._turns[run] = lane.key
            if lane.suspect:
                self._suspect = run
            if not usable:
                run.hand_back()
            self._reports.started(run)

    def _report(self, run: Run) -> None:
        del self._tasks[run]
        self._free += 1
        limits = run.handler.limits
        if limits.slots is not None:
            self._by_name[run.handler.job.name] -= 1
        if limits.concurrency is not None:
            self._frees_room = True
        if self._turns and (turn := self._turns.pop(run, None)) and self.lanes.expect(turn):
            self._turns[run], self._frees_room = turn, True  # the claim for its slot passes the turn on first
        run.ended = time.monotonic()
        self._finished.append(run)
        self.wake()

    def _forget(self, finished: list[Run], summary: asyncpg.Record, in_doubt: bool) -> None:
        for run in finished:
            run.let_go()
            if self.runs.get(run.id) is run:
                del self.runs[run.id]
            if self._suspect is run:  # only now can the next suspect's crash no longer be blamed on it
                self._suspect = None
        self._reports.ended(finished, summary["lost"] or (), summary["overruled"] or (), in_doubt)
        self.after_outcomes(finished)
