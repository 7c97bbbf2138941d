"""Calling a step's function within its timeout, whether or not the function lets itself be stopped."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from bikesched._base.odd_exceptions import is_a
from bikesched._base.tasks import spawn
from bikesched._run.abandon import GRACE, abandon_task, delegates
from bikesched._run.branches import this_task
from bikesched._run.countdown import Countdown
from bikesched._run.execution import Executor, Mode
from bikesched._run.workers.capacity import Capacity, Wait
from bikesched._run.workers.hooks import Returned
from bikesched._run.workers.threads import Caller


class TimedCall:
    """The function runs in a task of its own, so that the step can go on without it.

    Attributes:
        expired: The timeout cancelled the function, which may therefore have had its effect without saying so.
        abandoned: The function ignored its cancellation, and is still running.
    """

    def __init__(self, executor: Executor, caller: Caller, timeout: float) -> None:
        self.expired = self.abandoned = False
        self._executor = executor
        self._caller = caller
        self._timeout = timeout
        self._over = asyncio.Event()
        self._timers: list[Countdown] = []

    async def result(self, fn: Callable[..., Any], args: tuple[Any, ...], mode: Mode | None, wait: Wait) -> Any:
        own = this_task()
        self.task = delegates[own] = task = spawn(self._call(fn, args, mode, wait))
        task.add_done_callback(lambda _: self._over.set())
        self._after(self._timeout, self._time_out)
        try:
            cancellation = await self._wait()
        finally:
            del delegates[own]
            for timer in self._timers:
                timer.cancel()
        value, error = task.result() if task.done() and not task.cancelled() else (None, asyncio.CancelledError())
        if error is None:
            return value
        if is_a(error, asyncio.CancelledError):
            if cancellation is not None:
                raise cancellation
            if self.expired:
                raise TimeoutError(f"step {self._caller[1]!r} passed its timeout of {self._timeout:g} s") from error
        raise error

    async def _call(self, fn: Callable[..., Any], args: tuple[Any, ...], mode: Mode | None, wait: Wait) -> Returned:
        async def wait_untimed(ready: asyncio.Future[None], capacity: Capacity | None) -> None:
            self._timers[0].pause()
            await wait(ready, capacity)
            self._timers[0].resume()

        try:
            return await self._executor.call(fn, args, mode, self._caller, wait_untimed), None
        except BaseException as error:
            return None, error

    async def _wait(self) -> asyncio.CancelledError | None:
        """Wait until the function has ended or is abandoned. A cancellation is passed on to it, and returned."""
        cancellation = None
        while not self._over.is_set():
            try:
                await self._over.wait()
            except asyncio.CancelledError as error:
                if not self.task.cancel():
                    raise
                if cancellation is None:
                    self._after(GRACE, self._abandon)
                cancellation = error
        return cancellation

    def _time_out(self) -> None:
        if self._executor.threads.is_running(self._caller):  # it cannot be stopped, so its result is worth waiting for
            self._after(self._timeout, self._expire)
        else:
            self._expire()

    def _expire(self) -> None:
        self.expired = self.task.cancel()
        self._after(GRACE, self._abandon)

    def _abandon(self) -> None:
        if not self.task.done():
            self.abandoned = True
            abandon_task(self.task, f"step {self._caller[1]!r} of job {self._caller[0]}")
            self._over.set()

    def _after(self, seconds: float, callback: Callable[[], None]) -> None:
        self._timers.append(Countdown(seconds, callback))
