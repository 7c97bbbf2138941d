"""Keeping the slots full: each exchange stores the outcomes that are ready and claims jobs for the free slots."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from uuid import UUID

import asyncpg

from bikesched._base.tasks import spawn
from bikesched._model.limits import NO_LIMITS, Limits
from bikesched._model.new_jobs import NewJobs
from bikesched._model.settings import Settings
from bikesched._node.heartbeat import Heartbeat
from bikesched._node.lanes import Lane, Lanes, Request
from bikesched._node.reports import Reports
from bikesched._node.slots import MAX_BATCH, WIDTH, Slots
from bikesched._run.node_context import NodeContext
from bikesched._run.run import Run
from bikesched._store.batcher import MAX_WEIGHT
from bikesched._store.dispatch import PAST_ALL, Claim, Outcomes, exchange, insert_and_claim
from bikesched._store.inserts import Holders
from bikesched._store.session import Session

logger = logging.getLogger("bikesched")


class Dispatcher:
    def __init__(
        self, context: NodeContext, settings: Settings, node_id: UUID, heartbeat: Heartbeat, reports: Reports
    ) -> None:
        self.lanes = Lanes(self._limits_of)
        self.slots = Slots(context, settings.slots, self._collect)
        self.runs = self.slots.runs
        self.exchanges: set[asyncio.Future[None]] = set()  # each from before it is sent until its runs exist
        self.after_outcomes: Callable[[list[Run]], None] = lambda runs: None
        self.after_doubt: Callable[[], None] = lambda: None
        self._context = context
        self._queues = settings.queues
        self._history = settings.history
        self._node_id = node_id
        self._heartbeat = heartbeat
        self._reports = reports
        self._loop = asyncio.get_running_loop()
        self._finished: list[Run] = []
        self._group_turns: dict[Run, str] = {}  # the lane of each run that holds one
        self._answering = asyncio.Lock()
        self._surveyed = False
        self._waking = False
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._idle = asyncio.Event()

    def wake(self) -> None:
        if not self._waking and self._may_exchange():
            self._waking = True
            self._loop.call_soon(self._dispatch)

    def surveyed(self, lanes: list[str], cursors: list[bytes]) -> None:
        """These are all the lanes that have jobs. Before that is known, news of a job could let it jump the line."""
        for lane, head in zip(lanes, cursors, strict=True):
            self.lanes.hear(lane, head)
        self.lanes.release()
        self._surveyed = True
        self.wake()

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
        if self._limits_of(job.name, job.queue) != NO_LIMITS:
            return None
        lane = Lane("", job.name, job.queue, NO_LIMITS, False, False, PAST_ALL)
        return self._insert_and_claim(session, jobs, Request(count, [lane], [], PAST_ALL))

    async def _insert_and_claim(self, session: Session, jobs: NewJobs, request: Request) -> Holders:
        claims: list[asyncpg.Record] = []
        lease, under_way = self._heartbeat.lease, self._loop.create_future()
        self.slots.reserve(request)
        self.exchanges.add(under_way)
        try:
            *claims, summary = await insert_and_claim(session, self._node_id, self._history, jobs)
            holders: Holders = summary["holders"]
            return holders
        except BaseException:
            self.after_doubt()
            raise
        finally:
            self._start(request, claims, lease)
            self.exchanges.discard(under_way)
            under_way.cancel()  # which, unlike a result, does not mind if `close` came first
            self.wake()

    def _dispatch(self) -> None:
        self._waking = False
        now = time.monotonic()  # once: a hold that ended between two readings would be neither asked for nor waited for
        while self._may_exchange():
            finished, request = self._take_finished(), self._request(now)
            if not finished and request is None:
                self._wait_for_held_lanes(now)
                break
            task = spawn(self._exchange(finished, request), self._context.variables.copy())
            task.add_done_callback(self.exchanges.discard)
            self.exchanges.add(task)
        if not self.exchanges:
            self._idle.set()

    def _limits_of(self, name: str, queue: str) -> Limits | None:
        handler = self._context.handlers.get(name)
        return handler.limits if handler and (not self._queues or queue in self._queues) else None

    def _collect(self, run: Run) -> None:
        self._finished.append(run)
        self.wake()

    def _take_finished(self) -> list[Run]:
        count = weight = 0
        for run in self._finished[: MAX_BATCH if self.exchanges else self.slots.batch(0)]:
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
        return len(self.exchanges) < WIDTH and not self.slots.stocked and not self._closed

    def _may_claim(self) -> bool:
        return self._surveyed and not (self._context.stopping or self._closed) and self._heartbeat.lease_holds()

    def _request(self, now: float) -> Request | None:
        request = self.lanes.request(self.slots.want, now, self.slots.have_room_for) if self._may_claim() else None
        if request is not None:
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
                self.lanes.answer(request, summary["cursors"], summary["holds"], served, len(claims), time.monotonic())
            if in_doubt:
                self.after_doubt()
            await self._let_quick_handlers_end()
            self.exchanges.discard(asyncio.current_task())
            self._dispatch()

    async def _let_quick_handlers_end(self) -> None:
        """So that their outcomes go in one batch. Each turn of the loop may seat more of them."""
        collected = None
        while collected != len(self._finished):
            collected = len(self._finished)
            await asyncio.sleep(0)

    async def _send(self, outcomes: Outcomes | None, claim: Claim | None) -> tuple[list[asyncpg.Record], bool]:
        """Never gives up: these outcomes are work that has been done."""
        in_doubt = False

        async def send(session: Session) -> list[asyncpg.Record]:
            nonlocal in_doubt
            in_doubt = in_doubt or session.resent
            return await exchange(session, self._node_id, self._history, outcomes, claim if self._may_claim() else None)

        while True:
            try:
                return await self._context.database.for_engine.run(send), in_doubt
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
