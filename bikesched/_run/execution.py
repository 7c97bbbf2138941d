"""Where a user's function runs. Handlers, steps, fallbacks, compensations and failure handlers are all called here."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import math
from collections.abc import Awaitable, Callable
from typing import Any, Literal
from uuid import UUID

import anyio
import anyio.to_thread

from bikesched._codec.annotations import is_async

Mode = Literal["loop", "thread"]
Caller = tuple[UUID, str, str]  # a job, its step, and whether it is the step's "function" or its "fallback"
# A value, or else an exception. It is passed as a pair because futures and tasks treat some exceptions specially.
Returned = tuple[Any, BaseException | None]


class ThreadCall(concurrent.futures.Future[Returned]):
    """One call in a worker thread, which goes on when its caller is cancelled."""

    abandoned = False

    def run(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if self.set_running_or_notify_cancel():
            try:
                self.set_result((fn(*args), None))
            except BaseException as error:
                self.set_result((None, error))


class Executor:
    """Calls users' functions for one node."""

    __slots__ = ("_limiter", "_threads")

    def __init__(self) -> None:
        # Slots already bound the threads. anyio's default limiter is the web framework's, and must not be used up.
        self._limiter = anyio.CapacityLimiter(math.inf)
        self._threads: dict[Caller | None, ThreadCall] = {}  # each thread removes its own entry

    def call(
        self, fn: Callable[..., Any], args: tuple[Any, ...], mode: Mode | None = None, caller: Caller | None = None
    ) -> Awaitable[Any]:
        """Without a `mode`, a coroutine function runs on the event loop, and any other callable in a thread.

        Handlers pass "loop": they are known to be async, even under a decorator that is a plain function.
        A `caller` has one thread at a time, so the call first waits for one that an earlier attempt left behind.
        """
        if mode == "loop" or (mode is None and is_async(fn)):
            return fn(*args)  # type: ignore[no-any-return]
        return self._call_in_thread(fn, args, caller)

    def is_in_thread(self, caller: Caller) -> bool:
        """Whether the caller's present attempt is running in a thread."""
        return (thread := self._threads.get(caller)) is not None and not thread.abandoned

    async def thread_ended(self, caller: Caller | None) -> None:
        """Returns once the caller has no thread."""
        while (thread := self._threads.get(caller)) is not None:
            await asyncio.wait([asyncio.wrap_future(thread)])

    def abandoned_threads(self) -> list[Caller]:
        return [caller for caller, thread in self._threads.copy().items() if caller and thread.abandoned]

    async def _call_in_thread(self, fn: Callable[..., Any], args: tuple[Any, ...], caller: Caller | None) -> Any:
        thread = ThreadCall()
        if caller is not None:
            await self.thread_ended(caller)
            self._threads[caller] = thread
            thread.add_done_callback(lambda _: self._threads.pop(caller))
        try:
            await anyio.to_thread.run_sync(thread.run, fn, args, abandon_on_cancel=True, limiter=self._limiter)
        finally:
            thread.abandoned = not thread.cancel()  # cancelling works only if it has not begun
        value, error = thread.result()
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value
