"""Calling functions in anyio's worker threads, which cannot be stopped."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from bikesched._run.workers.capacity import Capacity, Wait
from bikesched._run.workers.hooks import Returned, WorkerHooks, call_wrapped
from bikesched._run.workers.thread_place import ThreadPlace, thread_place
from bikesched._run.workers.thread_queue import ThreadQueue

Caller = tuple[UUID, str, str]  # a job, its step, and whether it is the step's "function" or its "fallback"


class ThreadCall(concurrent.futures.Future[Returned]):
    """One call in a worker thread, which goes on when its caller is cancelled.

    Attributes:
        recorded: Once it is abandoned, this resolves when other nodes can know of it, or it has ended.
        holders: The numbers under which it has places in limits.
    """

    abandoned = False
    recorded: concurrent.futures.Future[None]
    holders: tuple[int, ...] = ()

    def set_recorded(self) -> None:
        with suppress(concurrent.futures.InvalidStateError):
            self.recorded.set_result(None)

    def run(self, hooks: WorkerHooks, fn: Callable[..., Any], args: tuple[Any, ...], place: ThreadPlace | None) -> None:
        if self.set_running_or_notify_cancel():
            thread_place.set(place)
            self.set_result(call_wrapped(hooks.wrappers, fn, args))


class Threads:
    """A node's worker threads.

    Attributes:
        capacity: None if only the node's slots bound its threads. An abandoned thread counts until it ends.
        abandoned: The calls that go on without their callers. Threads remove their own, so copy it before reading.
        record_soon: Has the heartbeat record those.
    """

    def __init__(self, count: int | None, hooks: WorkerHooks) -> None:
        self.capacity = None if count is None else Capacity(count)
        self.abandoned: dict[Caller, ThreadCall] = {}
        self.record_soon: Callable[[], None] = lambda: None
        self._hooks = hooks
        self._queue = ThreadQueue()
        self._calls: dict[Caller, ThreadCall] = {}  # each thread removes its own entry

    def is_running(self, caller: Caller) -> bool:
        """Whether the caller's present attempt is running in a thread."""
        return (thread := self._calls.get(caller)) is not None and not thread.abandoned

    def abandoned_by(self, job_id: UUID) -> list[ThreadCall]:
        return [thread for caller, thread in self.abandoned.copy().items() if caller[0] == job_id and not thread.done()]

    def has(self, caller: Caller) -> bool:
        """Whether any attempt of the caller is running in a thread, even an abandoned one."""
        return caller in self._calls

    async def ended(self, caller: Caller) -> None:
        """Returns once the caller has no thread."""
        while (thread := self._calls.get(caller)) is not None:
            await asyncio.wait([asyncio.wrap_future(thread)])

    def note_holders(self, caller: Caller, holders: tuple[int, ...]) -> None:
        if (thread := self._calls.get(caller)) is not None:
            thread.holders += holders

    def abandon_all(self) -> None:
        """The callers have been cancelled, but may not have noticed yet."""
        for caller, thread in self._calls.copy().items():
            self._abandon(caller, thread)

    async def call(self, fn: Callable[..., Any], args: tuple[Any, ...], caller: Caller, wait: Wait) -> Returned:
        """A caller has one thread at a time, so one that an earlier attempt left behind must have `ended`."""
        capacity, thread, place = self.capacity, ThreadCall(), None
        if capacity is not None:
            await capacity.acquire(wait)
            place = ThreadPlace(capacity)
        self._calls[caller] = thread
        thread.add_done_callback(lambda _: self._calls.pop(caller, None))
        try:
            await self._queue.submit(partial(thread.run, self._hooks, fn, args, place))
        finally:
            if not thread.done():
                self._abandon(caller, thread)
            if place is not None:
                if thread.done():
                    place.release()
                else:
                    thread.add_done_callback(place.release_soon)
        return thread.result()

    async def close(self) -> None:
        await self._queue.close()

    def _abandon(self, caller: Caller, thread: ThreadCall) -> None:
        def forget(_: object) -> None:
            if self.abandoned.get(caller) is thread:
                del self.abandoned[caller]
            thread.set_recorded()

        if not (thread.abandoned or thread.cancel()):  # cancelling works only if it has not begun
            thread.abandoned, thread.recorded = True, concurrent.futures.Future()
            self.abandoned[caller] = thread
            thread.add_done_callback(forget)
