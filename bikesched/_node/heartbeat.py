"""Proof of life. It has a thread and a connection of its own, so a handler that blocks the loop cannot stop it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar
from uuid import UUID

from bikesched._base.errors import DatabaseUnavailable
from bikesched._model.settings import Settings
from bikesched._node.reports import Totals
from bikesched._node.stalls import StallWatch
from bikesched._run.node_context import NodeContext
from bikesched._store.pool import LONGEST_PAUSE, Pool
from bikesched._store.release import release
from bikesched._store.session import Session

T = TypeVar("T")

logger = logging.getLogger("bikesched")

BEATS_PER_TIMEOUT = 8
LEASE_SHARE = 0.9  # of node_timeout: the rest is for the handlers to stop before other nodes may take their jobs


class Heartbeat:
    """The callbacks run on the node's loop."""

    def __init__(self, context: NodeContext, settings: Settings, node_id: UUID, totals: Totals) -> None:
        self.on_beat: Callable[[float], None] = lambda next_death: None
        self.on_lapse: Callable[[], None] = lambda: None
        self.lease = 0  # changes when the node was taken for dead: what it claimed before then is not its own
        self.steady_since = math.inf  # when the present series of successful beats began
        self._context = context
        self._settings = settings
        self._node_id = node_id
        self._totals = totals
        self._reported = Totals()
        self._loop = asyncio.get_running_loop()
        self._stalls = StallWatch(min(1.0, settings.node_timeout / 2))
        self._thread = threading.Thread(target=self._in_thread, name="bikesched-heartbeat", daemon=True)
        self._said_borrowed = False
        self._lease_until = 0.0
        self._lease_timer: asyncio.TimerHandle | None = None
        self._first_beat: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stop: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stopped: concurrent.futures.Future[None] = concurrent.futures.Future()

    def lease_holds(self) -> bool:
        """Whether no other node can have been given this one's jobs."""
        return time.monotonic() < self._lease_until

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
        database, patience = self._context.database, self._settings.node_timeout / 4
        pool = Pool(database.connector, database.schema, 1, patience, self._settings.statement_timeout)
        # The watch also ends when the node's loop is closed without stop(): its jobs must not stay held.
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
                if self.steady_since < math.inf:
                    self.steady_since = math.inf
                    logger.warning("a heartbeat failed: %s", str(error) or type(error).__name__)
                    self._tell(self._context.database.drop_idle)
                await asyncio.sleep(min(interval, LONGEST_PAUSE) / 2)
            else:
                await asyncio.sleep(interval)

    async def _beat(self, pool: Pool) -> None:
        settings, now, before = self._settings, replace(self._totals), self._reported
        busy_slots = min(now.started - now.ended, settings.slots)  # the others were claimed ahead
        arguments = (
            self._node_id, self._context.node_name, os.getpid(), settings.slots,
            settings.queues and sorted(settings.queues), list(self._context.handlers), settings.node_timeout,
            settings.retention, settings.failed_retention, busy_slots, now.started - before.started,
            now.succeeded - before.succeeded, now.failed - before.failed, now.queue_delay - before.queue_delay,
            release().version,
        )  # fmt: skip
        sent = time.monotonic()
        [[was_dead, next_death]] = await self._send(pool, lambda session: session.call("heartbeat", *arguments))
        if was_dead and self._first_beat.done():
            self.lease += 1
            self._tell(self._lapse, "was taken for dead")
        self.steady_since = min(self.steady_since, time.monotonic()) if self.lease_holds() else time.monotonic()
        self._lease_until = sent + settings.node_timeout * LEASE_SHARE
        self._reported = now
        self._tell(self._after_beat, next_death)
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
            borrowed = asyncio.run_coroutine_threadsafe(database.for_engine.run(beat, deadline), self._loop)
            answer = await asyncio.wrap_future(borrowed)
        if not self._said_borrowed:
            self._said_borrowed = True
            logger.warning("heartbeats go through the event loop while their own thread cannot connect: %s", failure)
        return answer

    def _tell(self, callback: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop is closed, and the watch is about to notice
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _after_beat(self, next_death: float) -> None:
        if not self._stop.done():
            if self._lease_timer is None:
                self._check_lease()
            self.on_beat(next_death)

    def _check_lease(self) -> None:
        self._lease_timer = None
        if self.lease_holds():
            self._lease_timer = self._loop.call_later(self._lease_until - time.monotonic(), self._check_lease)
        else:
            self._lapse("has been cut off from the database for too long")

    def _lapse(self, how: str) -> None:
        logger.error(
            "node %r %s, and cancels its handlers: other nodes may take their jobs", self._context.node_name, how
        )
        self.on_lapse()
