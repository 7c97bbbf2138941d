"""From a thread that blocks to the event loop of a started node.

An anyio portal does not fit. Handing it a call waits for the loop with no timeout, so a health check would hang with
the loop; and it cancels through a scope, which cuts asyncpg's rollback short and leaves the transaction open.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import copy
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from bikesched._app.lifecycle import Life
from bikesched._base.errors import UsageError

if TYPE_CHECKING:
    from bikesched._app.bikesched import Bikesched

T = TypeVar("T")

LOOK_UP_EVERY = 0.5  # seconds: a loop that ends takes the calls that it has not begun with it, and tells nobody


def call(bikesched: Bikesched, operation: Callable[[Bikesched], Awaitable[T]], timeout: float = math.inf) -> T:
    """Run the operation where `bikesched` is started, or else on a stand-in that runs no jobs."""
    if (life := _life_of(bikesched)) is not None:
        return _wait(life.loop, _once_started(life, bikesched, operation), timeout)
    background = _Background.of_this_process()
    return _wait(background.loop, background.on_stand_in(bikesched, bikesched, operation), timeout)


def call_apart(bikesched: Bikesched, operation: Callable[[Bikesched], Awaitable[T]]) -> T:
    """As `call`, but without the node's loop, which may be waiting for the answer. The stand-in ends with the node."""
    life = _life_of(bikesched)
    if life is None or callable(bikesched._source):  # the user's function that connects may work only on that loop
        return call(bikesched, operation)
    background = _Background.of_this_process()
    return _wait(background.loop, background.on_stand_in(life, bikesched, operation))


def aside(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run what needs no started node."""
    return _wait(_Background.of_this_process().loop, coroutine)


def start(bikesched: Bikesched, work: bool | None) -> None:
    aside(_Background.of_this_process().start(bikesched, work))


def stop(bikesched: Bikesched) -> None:
    if (background := _Background.by_pid.get(os.getpid())) is not None:
        _wait(background.loop, background.stop(bikesched))


def _life_of(bikesched: Bikesched) -> Life | None:
    life = bikesched._life
    return None if life is None or life.over else life


async def _once_started(life: Life, bikesched: Bikesched, operation: Callable[[Bikesched], Awaitable[T]]) -> T:
    if life.node is None:
        await asyncio.shield(life.started())  # cancelling this call must not cancel the start
    return await operation(bikesched)


def _wait(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T], timeout: float = math.inf) -> T:
    """The coroutine sees the calling thread's context variables, and so its trace and request id."""
    if asyncio._get_running_loop() is loop:
        coroutine.close()
        raise UsageError(
            "bikesched.sync was called on bikesched's own event loop, and would block it for ever. "
            "In async code, leave out .sync and await the call"
        )
    future, deadline = asyncio.run_coroutine_threadsafe(coroutine, loop), time.monotonic() + timeout
    try:
        while True:
            with suppress(TimeoutError):
                future.exception(LOOK_UP_EVERY)
                break
            if time.monotonic() > deadline:
                raise TimeoutError
            if not loop.is_running() and all(loop is not b.loop for b in _Background.by_pid.values()):
                raise concurrent.futures.CancelledError
    except concurrent.futures.CancelledError:
        raise UsageError("bikesched, or the event loop that it was started on, stopped during this call") from None
    finally:
        with suppress(RuntimeError):  # the loop is closed
            future.cancel()  # after Ctrl-C
    return future.result()


class _Background:
    """An event loop in a thread, for programs that have none. A forked child makes its own."""

    by_pid: dict[int, _Background] = {}  # noqa: RUF012

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._stand_ins: dict[Bikesched | Life, asyncio.Task[Bikesched]] = {}
        self._lives: dict[Bikesched, Life | None] = {}
        self._followers: dict[Life, asyncio.Task[None]] = {}

    @classmethod
    def of_this_process(cls) -> _Background:
        if (background := cls.by_pid.get(os.getpid())) is None:
            new = cls()
            if (background := cls.by_pid.setdefault(new._pid, new)) is new:
                threading.Thread(target=new._serve, name="bikesched-sync", daemon=True).start()
                atexit.register(new._at_exit)
            else:  # another thread came first
                new.loop.close()
        return background

    async def start(self, bikesched: Bikesched, work: bool | None) -> None:
        await bikesched.start(work)
        self._lives[bikesched] = bikesched._life

    async def stop(self, bikesched: Bikesched) -> None:
        if (life := self._lives.pop(bikesched, None)) is not None and life is _life_of(bikesched):
            await bikesched.stop()
        await self._dismiss(bikesched)

    async def on_stand_in(
        self, owner: Bikesched | Life, bikesched: Bikesched, operation: Callable[[Bikesched], Awaitable[T]]
    ) -> T:
        """A copy is started, not `bikesched` itself, which the application may yet start on its own loop."""
        starting = self._stand_ins.get(owner)
        if starting is None or (starting.done() and starting.exception() is not None):
            starting = self._stand_ins[owner] = self.loop.create_task(_start_copy(bikesched))
        if isinstance(owner, Life) and owner not in self._followers:
            self._followers[owner] = self.loop.create_task(self._follow(owner))
        return await operation(await asyncio.shield(starting))

    async def _follow(self, life: Life) -> None:
        while not life.over:
            await asyncio.sleep(LOOK_UP_EVERY)
        await self._dismiss(life)
        del self._followers[life]

    async def _dismiss(self, owner: Bikesched | Life) -> None:
        if (starting := self._stand_ins.pop(owner, None)) is not None:
            starting.cancel()
            await asyncio.wait([starting])
            if not starting.cancelled() and starting.exception() is None:
                await starting.result().stop()

    async def _close(self) -> None:
        for bikesched in list(self._lives):
            await self.stop(bikesched)
        for follower in self._followers.values():
            follower.cancel()
        for owner in list(self._stand_ins):
            await self._dismiss(owner)

    def _serve(self) -> None:
        # A forked child inherits this frame and never unwinds it. So it never collects the parent's connections,
        # which would close them for the parent too.
        self.loop.run_forever()

    def _at_exit(self) -> None:
        if self._pid == os.getpid():
            _wait(self.loop, self._close())


async def _start_copy(bikesched: Bikesched) -> Bikesched:
    stand_in = copy.copy(bikesched)
    stand_in._life = None
    for name in vars(bikesched).keys() & dir(type(bikesched)):  # cached or patched, and bound to the original
        delattr(stand_in, name)
    await stand_in.start(work=False)
    return stand_in
