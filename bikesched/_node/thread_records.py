"""Telling other nodes of this one's abandoned threads, for as long as those live. That may be long after `stop()`."""

from __future__ import annotations

import asyncio
import atexit
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

from bikesched._base.retries import error_text
from bikesched._base.wording import plural
from bikesched._run.node_context import NodeContext
from bikesched._store.abandoned_threads import keep_only_places, record_threads, release_parked_jobs
from bikesched._store.nodes import leave
from bikesched._store.pool import Pool

logger = logging.getLogger("bikesched")

EXIT_TIMEOUT = 2.0  # seconds that an exiting process gives a stopped node to release its jobs

_exiting = threading.Event()
_staying: WeakKeyDictionary[threading.Thread, Callable[[], None]] = WeakKeyDictionary()  # with what wakes each


@atexit.register  # on import, so that it comes after the application's own exit functions
def _leave_at_exit() -> None:
    """The threads are about to end with the process, so nobody need wait for `node_timeout`."""
    _exiting.set()
    for thread, wake in list(_staying.items()):
        if thread.is_alive():
            wake()
            thread.join(EXIT_TIMEOUT)


class ThreadRecords:
    """Only the heartbeat's thread writes them, since the node's loop may have ended. `wake` has it beat at once."""

    def __init__(self, context: NodeContext, wake: Callable[[], None]) -> None:
        self._node_id = context.id
        self._threads = context.executor.threads
        self._clock = context.database.for_engine.clock
        self._wake = self._threads.record_soon = wake
        self._has_rows = False
        self._holders: set[int] | None = None  # under which a stopped node has places in limits

    @property
    def wanted(self) -> bool:
        return self._has_rows or bool(self._threads.abandoned)

    async def stored(self) -> None:
        """On the node's loop: returns once all abandoned threads are recorded."""
        self._wake()
        for thread in self._threads.abandoned.copy().values():
            await asyncio.shield(asyncio.wrap_future(thread.recorded))

    async def store(self, send: Callable[..., Awaitable[int]]) -> None:
        abandoned, self._has_rows = self._threads.abandoned.copy(), True
        self._has_rows = await send(lambda session: record_threads(session, self._node_id, abandoned)) > 0
        for thread in abandoned.values():
            if not thread.recorded.done():
                thread.add_done_callback(lambda _: self._wake())
            thread.set_recorded()

    def prepare_to_stay(self, heartbeat: threading.Thread) -> None:
        _staying[heartbeat] = self._wake
        threads = plural(len(self._threads.abandoned), "thread")
        logger.warning("stopped with %s still running; the node keeps their places until they end", threads)

    async def stay(self, pool: Pool, beat: Callable[[], Awaitable[None]], pause: Callable[[], Awaitable[None]]) -> None:
        """Keep the stopped node alive until its threads or its process end, and free what each thread had."""
        pool.clock = self._clock
        while self._threads.abandoned and not _exiting.is_set():
            try:
                await beat()
                await self.store(lambda operation: pool.run(operation, 0))
                await pool.run(release_parked_jobs, 0)
                await self._free_places(pool)
            except Exception as error:
                logger.debug("a stopped node cannot keep the places of its threads: %s", error_text(error))
            await pause()
        try:
            await pool.run(lambda session: leave(session, self._node_id), time.monotonic() + EXIT_TIMEOUT)
        except Exception as error:
            logger.debug("others take a stopped node's jobs after node_timeout: %s", error_text(error))

    async def _free_places(self, pool: Pool) -> None:
        holders = {number for thread in self._threads.abandoned.copy().values() for number in thread.holders}
        if holders != self._holders:
            await pool.run(pool.clock.read, 0)
            await pool.run(lambda session: keep_only_places(session, self._node_id, holders), 0)
            self._holders = holders
