"""Keeping the slots full: each exchange stores the outcomes that are ready and claims jobs for the free slots."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from uuid import UUID

import asyncpg

from bikesched._model.drafts import NewJobs
from bikesched._model.limits import NO_LIMITS
from bikesched._model.settings import Settings
from bikesched._node.heartbeat import Heartbeat
from bikesched._node.lanes import Lane, Lanes, Request
from bikesched._node.reports import Reports
from bikesched._node.slots import MAX_BATCH, Slots
from bikesched._run.host import Host
from bikesched._run.run import Run
from bikesched._store.batcher import MAX_WEIGHT
from bikesched._store.exchange import PAST_ALL, Claim, Outcomes, exchange, insert_and_claim
from bikesched._store.inserts import Holders
from bikesched._store.session import Session

logger = logging.getLogger("bikesched")

WIDTH = 2  # exchanges at once, so that Python runs one batch while PostgreSQL works on the other


class Dispatcher:
    def __init__(self, host: Host, settings: Settings, node_id: UUID, heartbeat: Heartbeat, reports: Reports) -> None:
        self.lanes = Lanes(
            lambda name, queue: name in host.handlers and (not settings.queues or queue in settings.queues)
        )
        self.slots = Slots(host, settings.slots, self._collect)
        self.runs = self.slots.runs
        self.exchanges: set[asyncio.Task[None]] = set()  # each from before it is sent until its runs exist
        self.after_outcomes: Callable[[list[Run]], None] = lambda runs: None
        self.after_doubt: Callable[[], None] = lambda: None
        self._host = host
        self._history = settings.history
        self._node_id = node_id
        self._heartbeat = heartbeat
        self._reports = reports
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()  # the node's, whoever wakes it; the handlers inherit it
        self._batch = min(math.ceil(settings.slots / WIDTH), MAX_BATCH)
        self._finished: list[Run] = []
        self._group_turns: dict[Run, str] = {}  # the lane of each run that holds one
        self._answering = asyncio.Lock()
        self._waking = False
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._idle = asyncio.Event()

    def wake(self) -> None:
        if not self._waking and self._may_exchange():
            self._waking = True
            self._loop.call_soon(self._dispatch)

    def cancel(self, job_id: UUID) -> None:
        def interrupt(_: object = None) -> None:
            if (run := self.runs.get(job_id)) is not None:
                run.cancel()

        interrupt()
        for under_way in self.exchanges:  # the news may have outrun the answer to the claim
            under_way.add_done_callback(interrupt)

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

    def close(self) -> None:
        self._closed = True
        self.slots.hand_back_all()
        self.slots.abandon_all()
        for pending in (*self.exchanges, self._timer):
            if pending is not None:
                pending.cancel()

    def insert_and_claim(self, session: Session, jobs: NewJobs) -> Awaitable[Holders] | None:
        """An idle node takes the jobs that it schedules in the commit that stores them. None if it cannot."""
        job, count = jobs.options[0], len(jobs.options)
        if self.exchanges or session.resent or not self._may_claim() or not self.lanes.all_held(time.monotonic()):
            return None
        if count > min(self.slots.free, len(jobs.payloads)) or jobs.options.count(job) < count:
            return None
        if job.delay or job.at or job.group or job.unique_key or job.queue is None:
            return None
        if not self.lanes.works_on(job.name, job.queue) or self._host.handlers[job.name].limits != NO_LIMITS:
            return None
        lane = Lane("", job.name, job.queue, False, PAST_ALL)
        return self._insert_and_claim(session, jobs, Request(count, [lane], [], PAST_ALL))

    async def _insert_and_claim(self, session: Session, jobs: NewJobs, request: Request) -> Holders:
        async def start() -> None:
            await answered.wait()
            self._start(request, rows[:-1], lease)
            await self._go_on()

        rows: list[asyncpg.Record] = []
        lease, answered = self._heartbeat.lease, asyncio.Event()
        self.slots.reserve(request)
        self._launch(start())
        try:
            rows = await insert_and_claim(session, self._node_id, self._history, jobs)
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
        while self._may_exchange():
            finished, request = self._take_finished(), self._request(now)
            if not finished and request is None:
                self._wait_for_held_lanes(now)
                break
            self._launch(self._exchange(finished, request))
        if not self.exchanges:
            self._idle.set()

    def _launch(self, work: Coroutine[None, None, None]) -> None:
        self.exchanges.add(task := self._loop.create_task(work, context=self._context.copy()))
        task.add_done_callback(self.exchanges.discard)

    async def _go_on(self) -> None:
        """The last act of an exchange."""
        await asyncio.sleep(0)  # quick handlers finish, and go in one batch
        self.exchanges.discard(asyncio.current_task())
        self._dispatch()

    def _collect(self, run: Run) -> None:
        self._finished.append(run)
        self.wake()

    def _take_finished(self) -> list[Run]:
        count = weight = 0
        for run in self._finished[: MAX_BATCH if self.exchanges else self._batch]:
            count += 1
            if run.handler.limits.concurrency:  # the room that it leaves can be claimed in the same commit
                self.lanes.release([run.handler.job.name])
            if self._group_turns and run in self._group_turns and not self.lanes.expect(self._group_turns[run]):
                del self._group_turns[run]  # no lane would overtake its successor, so the matcher is soon enough
            if (weight := weight + len((run.outcome and run.outcome.result) or "")) > MAX_WEIGHT:
                break
        finished, self._finished = self._finished[:count], self._finished[count:]
        return finished

    def _may_exchange(self) -> bool:
        """Claims on trust do not share out the slots, so a third gets as many, and covers the others' commits."""
        return len(self.exchanges) < WIDTH + self.slots.quick and not self._closed

    def _may_claim(self) -> bool:
        return not self._host.stopping and self._heartbeat.lease_holds()

    def _request(self, now: float) -> Request | None:
        wanted = min(self.slots.free, self._batch) if self._may_claim() else 0
        if (request := self.lanes.request(wanted, now, self.slots.have_room_for)) is not None:
            self.slots.reserve(request)
        return request

    def _wait_for_held_lanes(self, now: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if (seconds := self.lanes.next_release(now)) < 86400:
            self._timer = self._loop.call_later(seconds + 0.001, self.wake)

    async def _exchange(self, finished: list[Run], request: Request | None) -> None:
        passing = [run.id for run in finished if self._group_turns.pop(run, None)] if self._group_turns else []
        claim = None if request is None else request.claim(passing)
        lease = self._heartbeat.lease
        (*claims, summary), in_doubt = await self._send(self._reports.describe(finished) if finished else None, claim)
        # Answers often come together, from one flush of the WAL. Taking them in turn gets the first one's successor
        # on its way before the second one's handlers run.
        async with self._answering:
            if finished:
                self.slots.forget(finished)
                self._reports.ended(finished, summary["lost"] or (), summary["overruled"] or (), in_doubt)
                self.after_outcomes(finished)
            if request is not None:
                self._start(request, claims, lease)
                served = {claim["lane"] - 1 for claim in claims}
                self.lanes.answer(request, summary["heads"], summary["holds"], served, len(claims), time.monotonic())
            if in_doubt:
                self.after_doubt()
            await self._go_on()

    async def _send(self, outcomes: Outcomes | None, claim: Claim | None) -> tuple[list[asyncpg.Record], bool]:
        """Never gives up: these outcomes are work that has been done."""
        in_doubt = False

        async def send(session: Session) -> list[asyncpg.Record]:
            nonlocal in_doubt
            in_doubt = in_doubt or session.resent
            return await exchange(session, self._node_id, self._history, outcomes, claim if self._may_claim() else None)

        while True:
            try:
                return await self._host.database.for_engine.run(send), in_doubt
            except Exception as error:
                logger.error("cannot store outcomes or claim jobs, and will try again: %s", error)
                in_doubt = True
                await asyncio.sleep(1)

    def _start(self, request: Request, claims: Sequence[asyncpg.Record], lease: int) -> None:
        usable = self._may_claim() and lease == self._heartbeat.lease
        runs = self.slots.fill(request, claims)
        for run in runs:
            if run.handler.limits.group_concurrency and run.claim["group_key"]:
                self._group_turns[run] = request.lanes[run.claim["lane"] - 1].key
            if not usable:
                run.hand_back()
        self._reports.started(runs)
