"""Hands calls to anyio's worker threads. A busy node keeps each thread for many calls, which saves CPU."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from queue import Empty, SimpleQueue

import anyio
import anyio.to_thread

from bikesched._base.tasks import spawn

LINGER = 0.1  # seconds that a thread waits for another call, before it goes back to anyio


class ThreadQueue:
    """No call waits for another to end: each one in the queue has a thread that is free or on its way."""

    def __init__(self) -> None:
        # anyio's default limiter is the web framework's, and must not be used up.
        self._limiter = anyio.CapacityLimiter(math.inf)
        self._queue: SimpleQueue[tuple[Context, Callable[[], None], asyncio.Future[None]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._spare = 0  # free threads, less the calls in the queue
        self._finished: list[asyncio.Future[None]] = []
        self._borrowers: set[asyncio.Task[None]] = set()

    def submit(self, call: Callable[[], None]) -> asyncio.Future[None]:
        """`call` must not raise. Cancelling the future does not stop it."""
        done = asyncio.get_running_loop().create_future()
        spare = self._take_spare()
        self._queue.put((copy_context(), call, done))
        if not spare:
            self._borrowers.add(task := spawn(self._borrow(), Context()))
            task.add_done_callback(self._borrowers.discard)
        return done

    async def close(self) -> None:
        """Leave the threads to end by themselves."""
        for task in self._borrowers:
            task.cancel()
        if self._borrowers:
            await asyncio.wait(self._borrowers)

    def _take_spare(self) -> bool:
        with self._lock:
            if spare := self._spare > 0:
                self._spare -= 1
        return spare

    async def _borrow(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            await anyio.to_thread.run_sync(self._serve, loop, abandon_on_cancel=True, limiter=self._limiter)
        except Exception as error:  # the system has no more threads
            await self._do_without_thread(error)

    async def _do_without_thread(self, error: Exception) -> None:
        """No thread could be started. Leave the call to a spare thread, or else fail one of the queued calls."""
        while not self._take_spare():
            try:
                done = self._queue.get_nowait()[2]
            except Empty:  # another thread has taken the call, and will soon be counted as spare
                await asyncio.sleep(0.001)
            else:
                if not done.done():
                    done.set_exception(error)
                return

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        set_by_anyio = list(copy_context().items())
        while True:
            try:
                context, call, done = self._queue.get(timeout=LINGER)
            except Empty:
                if self._take_spare():
                    return
                continue
            for variable, value in set_by_anyio:
                context.run(variable.set, value)
            context.run(call)
            with self._lock:
                self._spare += 1
                self._finished.append(done)
                first = len(self._finished) == 1
            del context, call, done
            if first:
                with suppress(RuntimeError):  # the loop is closed
                    loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        with self._lock:
            finished, self._finished = self._finished, []
        for done in finished:
            if not done.done():
                done.set_result(None)
