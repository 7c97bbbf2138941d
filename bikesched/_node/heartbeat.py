"""The heartbeat has a thread and a connection of its own, so that a handler that blocks the loop cannot stop it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from bikesched._base.errors import DatabaseUnavailable
from bikesched._base.retries import Retries, error_text
from bikesched._model.settings import Settings
from bikesched._model.tallies import Tallies, Tally
from bikesched._node.lease import Lease
from bikesched._node.stalls import Stall, StallWatch
from bikesched._node.thread_records import ThreadRecords
from bikesched._run.node_context import NodeContext
from bikesched._store.activity import report_activity
from bikesched._store.nodes import Activity, HeartbeatAnswer, forfeit_jobs, heartbeat, report_stall
from bikesched._store.pool import LONGEST_PAUSE, Pool
from bikesched._store.session import Session

T = TypeVar("T")

logger = logging.getLogger("bikesched")

BEATS_PER_TIMEOUT = 8
LEASE_SHARE = 0.9  # of node_timeout: the rest is for the handlers to stop before other nodes may take their jobs

# Is told, from the heartbeat's thread, the seconds after which to kill the process unless it is told again.
Watchdog = Callable[[float], None]


class Heartbeat:
    """Renews the node's lease, unless its loop is stalled. The two callbacks run on that loop.

    `on_beat` gets the answer to each heartbeat, and when that came. `on_lapse` is called when the lease is lost.
    """

    def __init__(
        self,
        context: NodeContext,
        settings: Settings,
        node_id: UUID,
        lease: Lease,
        on_beat: Callable[[HeartbeatAnswer, float], None],
        on_lapse: Callable[[], None],
        watchdog: Watchdog | None,
    ) -> None:
        self.thread_records = ThreadRecords(context, self.beat_now)
        self._lease = lease
        self._on_beat = on_beat
        self._on_lapse = on_lapse
        self._watchdog = watchdog if settings.stall_timeout is not None else None
        self._reported_stall: Stall | None = None
        self._context = context
        self._settings = settings
        self._node_id = node_id
        self._reported = Tally()
        self._reported_tallies = Tallies()
        self._loop = asyncio.get_running_loop()
        self._stalls = StallWatch(settings.node_timeout, settings.stall_timeout, context.builder.codecs.texts.conceals)
        self._thread = threading.Thread(target=self._in_thread, name="bikesched-heartbeat", daemon=True)
        self._warned_of_fallback = False
        self._shortest_timeout = settings.node_timeout  # a beat also looks at the other nodes, so theirs count too
        self._lease_timer: asyncio.TimerHandle | None = None
        self._first_beat: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._hurry: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stop: concurrent.futures.Future[bool] = concurrent.futures.Future()  # whether the node stays
        self._stopped: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def start(self) -> None:
        self._thread.start()
        await asyncio.shield(asyncio.wrap_future(self._first_beat))

    def beat_now(self) -> None:
        with suppress(concurrent.futures.InvalidStateError):  # it has been asked already, or the pause has just ended
            self._hurry.set_result(None)

    async def stop(self, stay: bool = False) -> None:
        """With `stay`, beats go on in the background for as long as the node has abandoned threads."""
        if not self._stop.done():
            if stay:
                self.thread_records.prepare_to_stay(self._thread)
            self._stop.set_result(stay)
        if self._lease_timer is not None:
            self._lease_timer.cancel()
        if self._thread.is_alive():
            await asyncio.wait([asyncio.wrap_future(self._stopped)], timeout=1)

    def _in_thread(self) -> None:
        try:
            asyncio.run(self._until_stopped())
        except Exception as error:
            if self._first_beat.done():
                raise
            self._first_beat.set_exception(error)
        finally:
            self._report_stopped()

    def _report_stopped(self) -> None:
        if not self._stopped.done():
            if self._watchdog is not None:
                self._watchdog(math.inf)
            self._stopped.set_result(None)

    async def _until_stopped(self) -> None:
        database, timeout = self._context.database, self._settings.node_timeout / 4
        pool = Pool(database.connector, database.schema, 1, timeout, self._settings.statement_timeout)
        # The stall watch returns if the node's loop is closed without stop(). Beats end then, to free its jobs.
        tasks = [asyncio.create_task(work) for work in (self._keep_beating(pool), self._stalls.watch(self._show_life))]
        try:
            ends: list[asyncio.Future[Any]] = [*tasks, asyncio.wrap_future(self._stop)]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            if self._stop.done() and self._stop.result():
                await asyncio.wait(tasks)
                self._report_stopped()
                pause = partial(self._pause, self._settings.node_timeout / BEATS_PER_TIMEOUT)
                await self.thread_records.stay(pool, partial(self._beat, pool), pause)
        finally:
            pool.close()

    async def _keep_beating(self, pool: Pool) -> None:
        interval, database = self._settings.node_timeout / BEATS_PER_TIMEOUT, self._context.database
        longest_pause = min(interval, LONGEST_PAUSE) / 2
        with Retries(database.for_engine.failing, "send a heartbeat", longest_pause / 4, longest_pause) as retries:
            while not self._stop.done():
                if (stall := self._stalls.stall) is not None:
                    await self._report_stall(pool, stall)
                    await asyncio.sleep(longest_pause)
                    continue
                try:
                    await self._beat(pool)
                except Exception as error:
                    if not self._first_beat.done():
                        self._first_beat.set_exception(error)
                        return
                    if self._lease.steady_since < math.inf:
                        self._lease.steady_since = math.inf
                        self._call_on_loop(database.drop_idle)
                    await retries.wait_after(error)
                else:
                    retries.succeeded()
                    await self._record_threads(pool)
                    await self._report_tallies(pool)
                    await self._pause(
                        self._shortest_timeout / BEATS_PER_TIMEOUT if self._lease.holds() else longest_pause
                    )

    async def _pause(self, seconds: float) -> None:
        try:
            with suppress(TimeoutError):
                # On Python 3.11, wait_for() swallows a cancellation that comes just as its future is resolved.
                async with asyncio.timeout(seconds):
                    await asyncio.wrap_future(self._hurry)
        finally:
            self._hurry = concurrent.futures.Future()

    async def _record_threads(self, pool: Pool) -> None:
        if self.thread_records.wanted:
            try:
                await self.thread_records.store(partial(self._send, pool))
            except Exception as error:
                logger.warning("cannot record this node's abandoned threads, so their jobs wait: %s", error_text(error))

    async def _report_tallies(self, pool: Pool) -> None:
        """Apart from the heartbeat's own statement, so that a failure here cannot cost the lease."""
        tallies = self._context.tallies.snapshot()
        if reports := tallies.since(self._reported_tallies):
            try:
                await self._send(pool, lambda session: report_activity(session, self._node_id, reports))
            except Exception as error:
                logger.debug("statistics will be sent with a later heartbeat: %s", error_text(error))
            else:
                self._reported_tallies = tallies

    async def _report_stall(self, pool: Pool, stall: Stall) -> None:
        """Name the cause, so that the crash counts against that job alone."""
        if stall is not self._reported_stall and (job_id := stall.job_id) is not None:
            try:
                await pool.run(lambda session: report_stall(session, self._node_id, job_id, stall.location), 0)
            except Exception as error:
                logger.warning("cannot record which job has stalled this node: %s", error_text(error))
        self._reported_stall = stall
        self._show_life()

    def _show_life(self) -> None:
        """Put off the watchdog until the lease expires. In an outage it does expire, but that is no reason to kill."""
        if self._watchdog is not None:
            stalled = self._reported_stall is not None and self._reported_stall is self._stalls.stall
            seconds = max(self._lease.expires - time.monotonic(), self._settings.node_timeout * 0.75)
            self._watchdog(0 if stalled else seconds)

    async def _beat(self, pool: Pool) -> None:
        settings, lease, now, before = self._settings, self._lease, self._context.tallies.total(), self._reported
        name, handlers = self._context.node_name, [] if self._stop.done() else list(self._context.handlers)
        activity = Activity(
            busy_slots=min(now.started - now.ended, settings.slots),  # any more are prefetched
            started=now.started - before.started,
            succeeded=now.succeeded - before.succeeded,
            failed=now.failed - before.failed,
            queue_delay=now.queue_delay - before.queue_delay,
        )
        if lease.forfeited:
            await self._send(pool, lambda session: forfeit_jobs(session, self._node_id))
            lease.generation += 1
            lease.forfeited = False
        sent = time.monotonic()
        answer = await self._send(
            pool, lambda session: heartbeat(session, self._node_id, name, settings, handlers, activity)
        )
        if answer.was_dead and self._first_beat.done() and not self._stop.done():
            lease.generation += 1
            self._call_on_loop(self._lapse, "was taken for dead")
        lease.steady_since = min(lease.steady_since, time.monotonic()) if lease.holds() else time.monotonic()
        lease.expires = sent + settings.node_timeout * LEASE_SHARE
        if lease.holds():
            self._stalls.forget_freezes()
        self._reported = now
        timeouts = (peer["timeout"] for peer in answer.peers if peer["age"] < peer["timeout"])
        self._shortest_timeout = min([settings.node_timeout, *timeouts])
        self._call_on_loop(self._after_beat, answer, time.monotonic())
        if not self._first_beat.done():
            self._first_beat.set_result(None)

    async def _send(self, pool: Pool, beat: Callable[[Session], Awaitable[T]]) -> T:
        database = self._context.database
        deadline = 0 if self._first_beat.done() else time.monotonic() + min(self._settings.statement_timeout, 5)
        if not database.connector.calls_user or self._stopped.done():
            return await pool.run(beat, deadline)
        try:
            return await pool.run(beat, 0)
        except DatabaseUnavailable as error:
            failure = error
        # The user's connection function may depend on a client or a lock that works on the node's loop alone.
        async with asyncio.timeout(max(self._settings.node_timeout / 4, deadline - time.monotonic())):
            on_loop = asyncio.run_coroutine_threadsafe(database.for_engine.run(beat, deadline), self._loop)
            answer = await asyncio.wrap_future(on_loop)
        if not self._warned_of_fallback:
            self._warned_of_fallback = True
            logger.warning(
                "heartbeats go through the event loop while their own thread cannot connect: %s", error_text(failure)
            )
        return answer

    def _call_on_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop is closed, and the stall watch is about to notice
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _after_beat(self, answer: HeartbeatAnswer, at: float) -> None:
        if not self._stop.done():
            if self._lease_timer is None:
                self._check_lease()
            self._on_beat(answer, at)

    def _check_lease(self, second_look: bool = False) -> None:
        self._lease_timer = None
        if self._lease.holds():
            self._lease_timer = self._loop.call_later(self._lease.expires - time.monotonic(), self._check_lease)
        elif not self._stalls.was_frozen:
            self._lapse("has been cut off from the database for too long")
        elif not second_look:
            # It is too late to stop in time. If no other node has taken the jobs, the next beat saves their work.
            self._lease_timer = self._loop.call_later(self._settings.node_timeout / 4, self._check_lease, True)
        else:
            self._lease.forfeited = True
            self._lapse("was too busy or frozen to renew its lease, as when a thread keeps the GIL")

    def _lapse(self, how: str) -> None:
        logger.error(
            "node %r %s, and cancels its handlers: other nodes may take their jobs", self._context.node_name, how
        )
        self._on_lapse()
