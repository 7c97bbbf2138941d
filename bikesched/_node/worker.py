"""The half of a node that runs jobs: its services, what wakes each, and the order in which they start and stop."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from uuid import UUID

from bikesched._base.errors import BikeschedError, DatabaseUnavailable
from bikesched._base.retries import Retries
from bikesched._model.new_jobs import NewJobs
from bikesched._model.settings import Settings
from bikesched._model.shared_limits import declarations
from bikesched._node.busy_callers import BusyCallers
from bikesched._node.dispatch.dispatcher import Dispatcher
from bikesched._node.heartbeat import Heartbeat, Watchdog
from bikesched._node.lease import Lease
from bikesched._node.services.clock_watch import ClockWatch
from bikesched._node.services.limit_lines import LimitLines
from bikesched._node.services.matcher import Matcher
from bikesched._node.services.recovery import Recovery
from bikesched._node.services.recurrences import Recurrences
from bikesched._node.services.retention import Retention
from bikesched._node.services.service import READS_PER_SECOND, Service
from bikesched._node.services.timers import Timers
from bikesched._node.stuck import StuckWatch
from bikesched._node.waiting_slots import WaitingSlots
from bikesched._run.fingerprint import short_fingerprint
from bikesched._run.node_context import NodeContext
from bikesched._run.renames import literal_digests
from bikesched._run.run import Run
from bikesched._store.abandoned_threads import release_jobs
from bikesched._store.inserts import Holders
from bikesched._store.limits import declare_limits
from bikesched._store.listener import Listener
from bikesched._store.nodes import HandlerDeclaration, HeartbeatAnswer, declare_handlers, leave, poll
from bikesched._store.notifications import (
    CallersOverlap,
    CancelRequested,
    ClockStepped,
    EventsCame,
    InboxFilled,
    JobsDue,
    LimitFreed,
    LimitTimerSet,
    MessagesSent,
    Notification,
    RecurrenceSet,
    RulesChanged,
    TimerSet,
)
from bikesched._store.pool import FOREVER
from bikesched._store.session import Session
from bikesched._store.waking import process_inbox, promote_timers

logger = logging.getLogger("bikesched")

FAST_POLL = 0.25
DECLARE_TIMEOUT = 1.0  # seconds that start() waits for a locked recurrence, and then between tries
CATCH_UP_TIMEOUT = 2.0  # seconds that start() gives the inbox, and then the timers
CLEANUP_TIMEOUT = 2.0  # seconds for each stage of stopping, such as cancelled handlers ending or the last writes


def poll_interval(settings: Settings, listener: Listener) -> float:
    return settings.poll_interval if listener.receiving else min(settings.poll_interval, FAST_POLL)


class Worker(Service):
    """As a service it polls, in case a notification was missed."""

    purpose = "poll for jobs"

    def __init__(
        self,
        context: NodeContext,
        settings: Settings,
        node_id: UUID,
        listener: Listener,
        on_outcomes: Callable[[list[Run]], None],
        watchdog: Watchdog | None,
    ) -> None:
        super().__init__()
        self._context = context
        self._settings = settings
        self._node_id = node_id
        self._listener = listener
        self._busy_callers = BusyCallers(listener)
        self._pool = pool = context.database.for_engine
        self._declaring = Retries(pool.failing, "store the recurrence of a new handler", DECLARE_TIMEOUT, 30)
        self.lease = lease = Lease()
        self.dispatcher = Dispatcher(context, settings, node_id, lease, on_outcomes, self._on_lost_answer)
        if settings.lingers:
            context.receivers.allow_lingering(self.dispatcher.slots.lend, lambda: listener.receiving, settings.slots)
        self.heartbeat = Heartbeat(
            context,
            settings,
            node_id,
            lease,
            self._on_beat,
            self.dispatcher.slots.hand_back_all,
            watchdog,
        )
        self.matcher = Matcher(pool, self.after_write)
        self.timers = Timers(pool, self.after_write)
        self.stuck = StuckWatch(self.dispatcher, self.matcher, self.timers, context.steps)
        self.waiting_slots = WaitingSlots(context, settings.slots, self.dispatcher.runs)
        self.recovery = Recovery(pool, node_id, lease, self.dispatcher, self.after_write)
        self.limit_lines = LimitLines(pool, self.after_write)
        self.retention = Retention(pool, settings)
        self.recurrences = Recurrences(context, node_id, settings.history, self.after_write)
        self.clock_watch = ClockWatch(pool, self._on_clock_step)
        self.services = (
            self,
            self.matcher,
            self.timers,
            self.limit_lines,
            self.recovery,
            self.retention,
            self.recurrences,
            self.clock_watch,
        )

    async def start(self) -> None:
        """Register the node, and raise if the database refuses it. Nothing is claimed before the poll at the end."""
        deadline = time.monotonic() + self._settings.statement_timeout
        await self._declare_handlers(deadline)
        await self._pool.run(self._pool.clock.read, deadline)
        await self._catch_up()
        deadline = time.monotonic() + self._settings.statement_timeout
        await self.heartbeat.start()
        if limits := declarations():
            await self._declare("limits", lambda session: declare_limits(session, self._node_id, limits), deadline)
        self._due.clear()  # what follows does all that it has been woken for so far
        await self._declare_handlers(deadline)
        if not await self.recurrences.declare(deadline, DECLARE_TIMEOUT):
            self.wake(DECLARE_TIMEOUT)
        self.wake(await self._poll(deadline))
        self.timers.wake()
        self.recurrences.wake()
        self.recovery.wake()
        self.retention.wake(1)

    async def _catch_up(self) -> None:
        """Before the first claim, since a job may have a newer payload in the inbox, or an urgent timer may be due.

        If that is slow or fails, the node starts anyway. Its services keep trying, and report it in `health()`.
        """
        for service, operation in ((self.matcher, process_inbox), (self.timers, promote_timers)):
            try:
                await self._pool.run(operation, time.monotonic() + CATCH_UP_TIMEOUT)
            except BikeschedError as error:
                logger.warning("starting, although the node cannot yet %s: %s", service.purpose, error)

    async def drain(self) -> None:
        self._context.stopping = True
        self._context.receivers.end_lingering()
        self.dispatcher.slots.hand_back_waiting()
        if not await self.dispatcher.drained(self._settings.shutdown_timeout):
            self.dispatcher.slots.hand_back_all()
            if not await self.dispatcher.drained(CLEANUP_TIMEOUT):
                self.dispatcher.slots.abandon_all()
                await self.dispatcher.drained(CLEANUP_TIMEOUT / 2)

    async def leave(self) -> None:
        self._context.stopping = True
        self.dispatcher.close()
        self._context.limits.close_all()
        await self._context.limits.store.close(CLEANUP_TIMEOUT)
        self.recovery.stop_watching()
        (threads := self._context.executor.threads).abandon_all()
        if not threads.abandoned or self.lease.forfeited:
            await self.heartbeat.stop()
            await self._release_jobs(leave)
            return
        stays = False
        try:
            stays = await self._release_jobs(release_jobs, after=self.heartbeat.thread_records.stored)
        finally:
            await self.heartbeat.stop(stays)

    async def _release_jobs(
        self, release: Callable[[Session, UUID], Awaitable[None]], after: Callable[[], Awaitable[None]] | None = None
    ) -> bool:
        """Returns whether it could reach the database."""
        try:
            async with asyncio.timeout(CLEANUP_TIMEOUT):
                if after is not None:
                    await after()
                await self._pool.run(self.dispatcher.park_outcomes)
                await self._pool.run(lambda session: release(session, self._node_id))
        except (TimeoutError, BikeschedError):
            logger.warning("stopped out of the database's reach; others take this node's jobs after node_timeout")
            return False
        return True

    def on_notification(self, notification: Notification) -> None:
        dispatcher = self.dispatcher
        match notification:
            case JobsDue():
                if dispatcher.lanes.announce(notification.lane, notification.cursor, notification.last):
                    dispatcher.wake()
            case InboxFilled():
                self.matcher.wake()
            case MessagesSent():
                self._context.receivers.tell(notification.addresses)
            case EventsCame():
                for job_id in dispatcher.runs.keys() & notification.job_ids:
                    dispatcher.runs[job_id].branches.check_now()
            case TimerSet():
                self.timers.wake(notification.due_in)
            case RecurrenceSet():
                self.recurrences.wake(notification.due_in)
            case LimitTimerSet():
                self.limit_lines.wake(notification.due_in)
            case LimitFreed():
                dispatcher.lanes.release(notification.names)
                dispatcher.wake()
            case CancelRequested():
                dispatcher.cancel(notification.job_id, notification.run)
            case CallersOverlap():
                if self._busy_callers.note_overlap():
                    self.wake()
            case ClockStepped():
                self.clock_watch.wake()
            case RulesChanged():
                self._context.limits.close_all()
                self._context.receivers.end_lingering()
                dispatcher.slots.hand_back_waiting()
                self.wake()

    def after_write(self) -> None:
        """Without notifications, the node must poll to find the work that its own writes have made."""
        if not self._listener.receiving:
            self.wake(0.002)

    def insert_and_claim(self, session: Session, jobs: NewJobs) -> Awaitable[Holders] | None:
        return self.dispatcher.insert_and_claim(session, jobs)

    async def work(self) -> float:
        await self._declare_handlers()
        await self._declare_recurrences()
        return await self._poll()

    async def _poll(self, deadline: float = FOREVER) -> float:
        """Returns the seconds until the next routine poll."""
        dispatcher, recurrences = self.dispatcher, self.recurrences
        await self._busy_callers.before_poll()
        running = dict(dispatcher.runs)
        found = await self._pool.run(
            lambda session: poll(session, list(running), recurrences.declared, list(recurrences.skipped)),
            deadline,
        )
        dispatcher.lanes.clock_peak.reached(found["clock_peak"] or 0)
        dispatcher.polled(found["lanes"], found["cursors"])
        for job_id in found["cancelled"]:
            running[job_id].cancel()
        if found["inbox"]:
            self.matcher.wake()
        if found["next_timer"] is not None:
            self.timers.wake(found["next_timer"])
        if found["next_limit"] is not None:
            self.limit_lines.polled(found["next_limit"])
        if found["next_tick"] is not None:
            recurrences.wake(found["next_tick"])
        self.wake(self._busy_callers.next_poll(found))
        rest = found["reads"] / READS_PER_SECOND if self._listener.receiving else 0
        return max(poll_interval(self._settings, self._listener), rest)

    def _on_beat(self, answer: HeartbeatAnswer, at: float) -> None:
        self.stuck.sample_dispatch()
        self.waiting_slots.log_if_new()
        self.recovery.observe(answer.peers, at)
        self.clock_watch.observe(answer.clock, at)
        self.dispatcher.wake()  # in case the lease had lapsed

    def _on_clock_step(self) -> None:
        self.heartbeat.beat_now()  # or operators would see the node as overdue
        self.timers.wake()
        self.recurrences.wake()
        self.dispatcher.lanes.release()  # a pause may have ended
        self.dispatcher.wake()

    def _on_lost_answer(self) -> None:
        self.recovery.look_for_lost_claims()

    async def _declare_handlers(self, deadline: float = FOREVER) -> None:
        new = [
            HandlerDeclaration(
                name,
                handler.job.queue,
                handler.job.priority,
                handler.limits,
                literal_digests(handler.fn),
                short_fingerprint(handler.fn),
            )
            for name, handler in self._context.handlers.items()
            if name not in self.dispatcher.declared
        ]
        if new:
            await self._declare("handlers", lambda session: declare_handlers(session, self._node_id, new), deadline)
            self.dispatcher.declared.update(handler.name for handler in new)

    async def _declare(self, what: str, store: Callable[[Session], Awaitable[None]], deadline: float) -> None:
        try:
            await self._pool.run(store, deadline)
        except DatabaseUnavailable as error:
            hint = "A change of their options waits for any transaction that has locked their rows"
            raise DatabaseUnavailable(f"could not store this node's {what}: {error}. {hint}") from error

    async def _declare_recurrences(self) -> None:
        try:
            if not await self.recurrences.declare():
                self.wake(DECLARE_TIMEOUT)
            self._declaring.succeeded()
        except Exception as error:  # the poll must go on
            self.wake(self._declaring.failed(error))
