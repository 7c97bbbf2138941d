"""Keeping the slots full: each statement stores the outcomes that are ready and claims jobs for the free slots."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from uuid import UUID

from bikesched._base.errors import DatabaseUnavailable
from bikesched._base.retries import Retries
from bikesched._base.tasks import spawn
from bikesched._model.limits import NO_LIMITS, Limits
from bikesched._model.new_jobs import NewJobs
from bikesched._model.settings import Settings
from bikesched._node.dispatch.lanes import Lane, Lanes, Request
from bikesched._node.dispatch.large_outcomes import LargeOutcomes
from bikesched._node.dispatch.left_jobs import LeftJobs
from bikesched._node.dispatch.reports import Reports
from bikesched._node.dispatch.runner import Runner
from bikesched._node.dispatch.shares import in_turn
from bikesched._node.dispatch.slots import MAX_BATCH, MAX_IN_FLIGHT, Slots
from bikesched._node.dispatch.unsent_outcomes import UnsentOutcomes
from bikesched._node.dispatch.worker_room import WorkerRoom
from bikesched._node.lease import Lease
from bikesched._run.abandoned_threads import keeps_place
from bikesched._run.node_context import NodeContext
from bikesched._run.outcome import Outcome
from bikesched._run.run import Run
from bikesched._store.dispatch import Answer, Claim, ClaimedJob, finish_and_claim, insert_and_claim, park_outcome
from bikesched._store.inserts import Holders
from bikesched._store.lanes import PAST_ALL
from bikesched._store.nodes import RunningJob
from bikesched._store.session import Session


class Dispatcher:
    """Sends the statements that finish and claim jobs.

    Attributes:
        in_flight: A future for each such statement, from before it is sent until the runs that it claimed exist.
        declared: The names whose limits this node has stored.
    """

    def __init__(
        self,
        context: NodeContext,
        settings: Settings,
        node_id: UUID,
        lease: Lease,
        on_outcomes: Callable[[list[Run]], None],
        on_lost_answer: Callable[[], None],
    ) -> None:
        """`on_outcomes` gets the runs whose outcomes were stored. After `on_lost_answer`, jobs may be claimed for
        this node that it does not know of."""
        self.declared: set[str] = set()
        self.lanes = Lanes(self._enforced_limits_of)
        workers = WorkerRoom(context, settings.slots, self.wake)
        self.slots = Slots(Runner(context), workers, settings.slots, self._collect, self.wake)
        self.runs = self.slots.runs
        self.left_jobs = LeftJobs(self.wake)
        context.steps.while_locked(self.slots.lend)
        self.in_flight: set[asyncio.Future[None]] = set()
        self._on_outcomes = on_outcomes
        self._on_lost_answer = on_lost_answer
        self._context = context
        self._queues = settings.queues
        self._history = settings.history
        self._statement_timeout = settings.statement_timeout
        self._node_id = node_id
        self._lease = lease
        self._reports = Reports(context)
        self._loop = asyncio.get_running_loop()
        self._unsent = UnsentOutcomes(self._store_alone, self._collect)
        self._large = LargeOutcomes(context, self._send_large, self._large_answered, self.wake)
        self._group_permits: dict[Run, tuple[Lane, bytes]] = {}  # where each run that holds a permit was claimed
        self._answering = asyncio.Lock()
        self._polled = False
        self._waking = False
        self._closed = False
        self._timer: asyncio.TimerHandle | None = None
        self._idle = asyncio.Event()

    def wake(self) -> None:
        if not self._waking and self._may_send():
            self._waking = True
            self._loop.call_soon(self._dispatch)

    def polled(self, lanes: list[str], cursors: list[bytes]) -> None:
        """Take note of all the lanes that have jobs.

        Nothing is claimed before the first poll, or a job that was just announced could overtake older ones.
        """
        for lane, cursor in zip(lanes, cursors, strict=True):
            self.lanes.announce(lane, cursor)
        self.lanes.release()
        self._polled = True
        self.wake()

    def cancel(self, job_id: UUID, number: int) -> None:
        def interrupt(_: object = None) -> None:
            if (run := self.runs.get(job_id)) is not None and run.number <= number:
                run.cancel()

        interrupt()
        for statement in self.in_flight:  # the cancel may have arrived before the answer to the job's claim
            statement.add_done_callback(interrupt)

    async def drained(self, timeout: float) -> bool:
        """Wait until every outcome is stored, or waits only for a thread. Returns False after `timeout`."""
        try:
            async with asyncio.timeout(timeout):
                while self.in_flight or not all(run.awaited_thread and keeps_place(run) for run in self.runs.values()):
                    self._idle.clear()
                    await self._idle.wait()
        except TimeoutError:
            return False
        return True

    def close(self) -> None:
        self._closed = True
        self.slots.hand_back_all()
        self.slots.abandon_all()
        for pending in (*self.in_flight, *self._large.tasks, self._timer):
            if pending is not None:
                pending.cancel()

    async def park_outcomes(self, session: Session) -> None:
        """After `close`: park the outcomes of the jobs that are locked, or that keep their places for threads."""
        for run in [] if self._lease.forfeited else {*self._unsent.skips, *filter(keeps_place, self.runs.values())}:
            if not run.reported and run.awaited_thread is None:  # it has not wound down
                run.outcome = Outcome("released")
            job = RunningJob(run.id, run.number, run.handler.job.name)
            await park_outcome(session, self._node_id, job, self._reports.describe([run]))

    def insert_and_claim(self, session: Session, jobs: NewJobs) -> Awaitable[Holders] | None:
        """On an idle node, claim new jobs in the commit that stores them. Returns None if that is not possible."""
        job, count = jobs.options[0], len(jobs.options)
        if self.in_flight or session.resent or not self._may_claim() or not self.lanes.all_held(time.monotonic()):
            return None
        if self.slots.suspects.quarantined:
            return None
        if count > min(self.slots.free, len(jobs.payloads)) or jobs.options.count(job) < count:
            return None
        if job.delay or job.at or job.group or job.unique_key or job.queue is None:
            return None
        if self.limits_of(job.name, job.queue) != NO_LIMITS or not self.slots.have_memory:
            return None
        if (room := self.slots.workers.room(job.name)) is not None and room < count:
            return None
        lane = Lane("", job.name, job.queue)
        return self._insert_and_claim(session, jobs, Request(count, [lane], [], PAST_ALL))

    async def _insert_and_claim(self, session: Session, jobs: NewJobs, request: Request) -> Holders:
        claimed: list[ClaimedJob] = []
        generation, statement = self._lease.generation, self._loop.create_future()
        self.slots.reserve(request)
        self.in_flight.add(statement)
        try:
            claimed, holders = await insert_and_claim(session, self._node_id, self._history, jobs)
            return holders
        except BaseException:
            self._on_lost_answer()
            raise
        finally:
            self._start(request, claimed, generation)
            self.in_flight.discard(statement)
            statement.cancel()  # set_result() would raise if close() had cancelled it
            self.wake()

    def _dispatch(self) -> None:
        self._waking = False
        # Read the clock once: a lane whose hold ended between two readings would be neither claimed nor waited for.
        now = time.monotonic()
        while self._may_send():
            finished, request = self._take_finished(), self._request(now)
            if not finished and request is None:
                if self._unsent.ready:  # all that were taken were large
                    continue
                self._wait_for_held_lanes(now)
                break
            task = spawn(self._finish_and_claim(finished, request), self._context.variables.copy())
            task.add_done_callback(self.in_flight.discard)
            self.in_flight.add(task)
        if not self.in_flight:
            self._idle.set()

    def limits_of(self, name: str, queue: str) -> Limits | None:
        """None for the jobs that this node does not work on."""
        handler = self._context.handlers.get(name)
        return handler.limits if handler and (not self._queues or queue in self._queues) else None

    def _enforced_limits_of(self, name: str, queue: str) -> Limits | None:
        """A claim applies the stored limits, so the jobs of a handler that was just added wait until its own are."""
        limits = self.limits_of(name, queue)
        return limits if name in self.declared or limits == NO_LIMITS else None

    def _collect(self, run: Run) -> None:
        if (outcome := run.outcome) is not None and outcome.missing_key is not None and run not in self._unsent.skips:
            outcome.delay = self.left_jobs.leave(run, outcome.missing_key)
        run.let_go_if_unneeded()
        self._unsent.ready.append(run)
        self.wake()

    def _take_finished(self) -> list[Run]:
        finished, permits = self._unsent.take(MAX_BATCH if self.in_flight else self.slots.batch(0)), self._group_permits
        for run in finished:
            if run.handler.limits.concurrency:  # the same commit can claim a job in its place
                self.lanes.release([run.handler.job.name])
            if permits and run in permits and not self.lanes.expect_successor(*permits[run]):
                del permits[run]  # no lane would overtake its group's next job, so the matcher can pass the permit
        return finished

    def _store_alone(self, run: Run, size: int) -> None:
        self._group_permits.pop(run, None)  # no claim goes with it, so the matcher passes the permit
        self._large.add(run, size)

    def _may_send(self) -> bool:
        return len(self.in_flight) < MAX_IN_FLIGHT and not (
            self.slots.has_backlog or self._closed or self._lease.forfeited
        )

    def _may_claim(self) -> bool:
        return self._polled and not (self._context.stopping or self._closed) and self._lease.holds()

    def _request(self, now: float) -> Request | None:
        if self._unsent.piled_up or self._large.piled_up or self.slots.suspects.quarantined:
            return None
        has_room = self._has_room_while_standing_back if self.left_jobs.standing_back else self.slots.have_room_for
        request = self.lanes.request(self.slots.want, now, has_room) if self._may_claim() else None
        if request is not None:
            self.slots.reserve(request)
        return request

    def _has_room_while_standing_back(self, lane: Lane) -> bool:
        return lane.name not in self.left_jobs.standing_back and self.slots.have_room_for(lane)

    def _wait_for_held_lanes(self, now: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if (seconds := self.lanes.next_release(now)) < 86400:
            self._timer = self._loop.call_later(seconds + 0.001, self.wake)

    async def _finish_and_claim(self, finished: list[Run], request: Request | None) -> None:
        passing = [run.id for run in finished if self._group_permits.pop(run, None)] if self._group_permits else []
        claim = None if request is None else request.claim(passing)
        generation = self._lease.generation
        answer, resent = await self._send(finished, claim)
        # Two answers often come together, from one flush of the WAL. Handle one at a time, so that the statement
        # that follows the first is sent before the second one's handlers run.
        async with self._answering:
            self._answered(finished, answer, resent)
            if request is not None:
                self._start(request, answer.jobs, generation)
                self.lanes.update(request, answer, time.monotonic())
            if resent:
                self._on_lost_answer()
            await self._let_quick_handlers_end()
            self.in_flight.discard(asyncio.current_task())
            self._dispatch()

    def _answered(self, finished: list[Run], answer: Answer, resent: bool) -> None:
        if answer.skipped or self._unsent.skips:
            finished = self._unsent.resend_skipped(finished, set(answer.skipped))
        if finished:
            self.slots.forget(finished)
            self._reports.ended(finished, answer.lost, answer.overruled, resent)
            self._on_outcomes(finished)

    async def _send_large(self, run: Run, session: Session) -> Answer:
        if self._lease.forfeited:
            raise DatabaseUnavailable("the node's lease has lapsed")
        session.timeout = self._statement_timeout  # it cannot be made smaller, so it gets the longest
        return await finish_and_claim(session, self._node_id, self._history, self._reports.describe([run]), None)

    def _large_answered(self, run: Run, answer: Answer, resent: bool) -> None:
        self._answered([run], answer, resent)
        self.lanes.release([run.handler.job.name])
        self.wake()

    async def _let_quick_handlers_end(self) -> None:
        """Yield to the loop for as long as handlers keep ending, so that their outcomes go in one batch."""
        collected = None
        while collected != len(self._unsent.ready):
            collected = len(self._unsent.ready)
            await asyncio.sleep(0)

    async def _send(self, finished: list[Run], claim: Claim | None) -> tuple[Answer, bool]:
        """Retry for ever, so that no outcome is lost. Also returns whether an earlier try may have committed."""
        resent = False

        async def send(session: Session) -> Answer:
            nonlocal resent
            resent = resent or session.resent
            allowed = claim if self._may_claim() else None
            count = session.batch_size(len(finished))
            outcomes = self._reports.describe(finished[:count]) if finished else None
            answer = await finish_and_claim(session, self._node_id, self._history, outcomes, allowed)
            if count < len(finished):
                answer.skipped = [*answer.skipped, *(run.id for run in finished[count:])]
            return answer

        pool = self._context.database.for_engine
        with Retries(pool.failing, "store outcomes or claim jobs", 0.1, 2) as retries:
            while True:
                try:
                    return await pool.run(send), resent
                except Exception as error:
                    resent = True
                    await retries.wait_after(error)

    def _start(self, request: Request, claimed: list[ClaimedJob], generation: int) -> None:
        usable = self._may_claim() and generation == self._lease.generation
        runs = self.slots.fill(request, in_turn(claimed) if request.fair else claimed)
        for run in runs if request.limited else ():
            if run.handler.limits.group_concurrency and run.claim["group_key"]:
                n = run.claim["lane"] - 1
                self._group_permits[run] = request.lanes[n], request.cursors[n]
        if (quarantined := self.slots.suspects.quarantined) or not usable:
            for run in runs:
                if run is not quarantined or not usable:
                    run.hand_back()
        self._reports.started(runs)
