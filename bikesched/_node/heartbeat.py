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
from dataclasses import replace
from typing import TypeVar
from uuid import UUID

from bikesched._base.errors import DatabaseUnavailable
from bikesched._model.settings import Settings
from bikesched._node.dispatch.reports import Totals
from bikesched._node.lease import Lease
from bikesched._node.stalls import StallWatch
from bikesched._run.node_context import NodeContext
from bikesched._store.nodes import Activity, heartbeat
from bikesched._store.pool import LONGEST_PAUSE, Pool
from bikesched._store.session import Session

T = TypeVar("T")

logger = logging.getLogger("bikesched")

BEATS_PER_TIMEOUT = 8
LEASE_SHARE = 0.9  # of node_timeout: the rest is for the handlers to stop before other nodes may take their jobs


class Heartbeat:
    """Renews the node's lease. The callbacks run on the node's loop.

    `on_beat` gets the seconds until the next node times out. `on_lapse` is called when the lease has been lost.
    """

    def __init__(
        self,
        context: NodeContext,
        settings: Settings,
        node_id: UUID,
        lease: Lease,
        totals: Totals,
        on_beat: Callable[[float | None], None],
        on_lapse: Callable[[], None],
    ) -> None:
        self._lease = lease
        self._on_beat = on_beat
        self._on_lapse = on_lapse
        self._context = context
        self._settings = settings
        self._node_id = node_id
        self._totals = totals
        self._reported = Totals()
        self._loop = asyncio.get_running_loop()
        self._stalls = StallWatch(min(1.0, settings.node_timeout / 2))
        self._thread = threading.Thread(target=self._in_thread, name="bikesched-heartbeat", daemon=True)
        self._warned_of_fallback = False
        self._lease_timer: asyncio.TimerHandle | None = None
        self._first_beat: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stop: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stopped: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def start(self) -> None:
        self._thread.start()
        await asyncio.shield(asyncio.wrap_future(self._first_beat))

    async def stop(self) -> None:
        if not self._stop.done():
            self._stop.set_result(None)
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
            self._stopped.set_result(None)

    async def _until_stopped(self) -> None:
        database, timeout = self._context.database, self._settings.node_timeout / 4
        pool = Pool(database.connector, database.schema, 1, timeout, self._settings.statement_timeout)
        # The stall watch returns if the node's loop is closed without stop(). Beats end then, to free its jobs.
        tasks = [asyncio.create_task(self._keep_beating(pool)), asyncio.create_task(self._stalls.watch())]
        try:
            await asyncio.wait([*tasks, asyncio.wrap_future(self._stop)], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            pool.close()

    async def _keep_beating(self, pool: Pool) -> None:
        interval = self._settings.node_timeout / BEATS_PER_TIMEOUT
        while True:
            try:
                await self._beat(pool)
            except Exception as error:
                if not self._first_beat.done():
                    self._first_beat.set_exception(error)
                    return
                if self._lease.steady_since < math.inf:
                    self._lease.steady_since = math.inf
                    logger.warning("a heartbeat failed: %s", str(error) or type(error).__name__)
                    self._call_on_loop(self._context.database.drop_idle)
                await asyncio.sleep(min(interval, LONGEST_PAUSE) / 2)
            else:
                await asyncio.sleep(interval)

    async def _beat(self, pool: Pool) -> None:
        settings, lease, now, before = self._settings, self._lease, replace(self._totals), self._reported
        name, handlers = self._context.node_name, list(self._context.handlers)
        activity = Activity(
            busy_slots=min(now.started - now.ended, settings.slots),  # any more are prefetched
            started=now.started - before.started,
            succeeded=now.succeeded - before.succeeded,
            failed=now.failed - before.failed,
            queue_delay=now.queue_delay - before.queue_delay,
        )
        sent = time.monotonic()
        answer = await self._send(
            pool, lambda session: heartbeat(session, self._node_id, name, settings, handlers, activity)
        )
        if answer["was_dead"] and self._first_beat.done():
            lease.generation += 1
            self._call_on_loop(self._lapse, "was taken for dead")
        lease.steady_since = min(lease.steady_since, time.monotonic()) if lease.holds() else time.monotonic()
        lease.expires = sent + settings.node_timeout * LEASE_SHARE
        self._reported = now
        self._call_on_loop(self._after_beat, answer["next_death"])
        if not self._first_beat.done():
            self._first_beat.set_result(None)

    async def _send(self, pool: Pool, beat: Callable[[Session], Awaitable[T]]) -> T:
        database = self._context.database
        deadline = 0 if self._first_beat.done() else time.monotonic() + min(self._settings.statement_timeout, 5)
        if not database.connector.calls_user:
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
            logger.warning("heartbeats go through the event loop while their own thread cannot connect: %s", failure)
        return answer

    def _call_on_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop is closed, and the stall watch is about to notice
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _after_beat(self, next_death: float | None) -> None:
        if not self._stop.done():
            if self._lease_timer is None:
                self._check_lease()
            self._on_beat(next_death)

    def _check_lease(self) -> None:
        self._lease_timer = None
        if self._lease.holds():
            self._lease_timer = self._loop.call_later(self._lease.expires - time.monotonic(), self._check_lease)
        else:
            self._lapse("has been cut off from the database for too long")

    def _lapse(self, how: str) -> None:
        logger.error(
            "node %r %s, and cancels its handlers: other nodes may take their jobs", self._context.node_name, how
        )
        self._on_lapse()
