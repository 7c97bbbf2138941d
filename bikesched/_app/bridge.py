"""Running a blocking caller's operation on the event loop of a node.

If the application has started its `Bikesched`, that node is used. Otherwise a fallback client is started on a
background thread: a copy of the `Bikesched` that runs no jobs. The original stays unstarted, so that the application
can still start it on its own loop.

An anyio portal does not fit, for two reasons. Submitting a call to it waits for the loop with no timeout, so a health
check would hang on a blocked loop. And it cancels through a cancel scope, which also cancels asyncpg's rollback and so
leaves the transaction open.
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
from typing import Any, ClassVar, TypeVar

from bikesched._app.client import Client
from bikesched._app.lifecycle import NodeTask
from bikesched._base.errors import UsageError
from bikesched._base.tasks import running_loop
from bikesched._model.observations import Observers

T = TypeVar("T")
Operation = Callable[[Client], Awaitable[T]]

# A loop that stops drops its pending calls without notice, so waiters check on it this often, in seconds.
LIVENESS_INTERVAL = 0.5


def call(client: Client, operation: Operation[T], timeout: float = math.inf) -> T:
    """Run the operation on the started node, or else on a fallback client, and wait for its result."""
    if (task := client._lifecycle.task) is not None:
        return _run_on(task.loop, _once_started(task, client, operation), timeout)
    background = _BackgroundLoop.of_this_process()
    return _run_on(background.loop, background.run_on_fallback(client, client, operation), timeout)


def call_in_this_thread(client: Client, operation: Operation[T]) -> T:
    """As `call`, for an operation on a blocking connection. It awaits only statements, which block instead.

    So an open transaction never waits for the node's loop, and the call costs no switch of threads.
    """
    started = _started_client(client) or call(client, _itself)
    if (task := started._lifecycle.task) is None or (node := task.node) is None:
        raise UsageError("bikesched stopped during this call")
    view = copy.copy(started)
    view._node = lambda: node
    if started._observers:
        view._observers = Observers()
        view._observers.add(lambda record: task.loop.call_soon_threadsafe(started._observers.tell, record))
    steps = operation(view).__await__()
    try:
        next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
    steps.close()
    raise RuntimeError("an operation on a blocking connection has awaited something other than a statement")


def _started_client(client: Client) -> Client | None:
    if client._lifecycle.task is not None:
        return client if client._lifecycle.node_if_started() is not None else None
    background = _BackgroundLoop.by_pid.get(os.getpid())
    return None if background is None else background.started_fallback(client)


async def _itself(client: Client) -> Client:
    return client


def call_off_node_loop(client: Client, operation: Operation[T]) -> T:
    """As `call`, for when the node's loop may be blocked on the result. The fallback client stops with the node."""
    task = client._lifecycle.task
    if task is None or callable(client._lifecycle.config.source):  # A connect function may need the node's loop.
        return call(client, operation)
    background = _BackgroundLoop.of_this_process()
    return _run_on(background.loop, background.run_on_fallback(task, client, operation))


def run_in_background(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that needs no started node, and wait for its result."""
    return _run_on(_BackgroundLoop.of_this_process().loop, coroutine)


def start(client: Client, work: bool | None) -> None:
    run_in_background(_BackgroundLoop.of_this_process().start(client, work))


def stop(client: Client) -> None:
    if (background := _BackgroundLoop.by_pid.get(os.getpid())) is not None:
        _run_on(background.loop, background.stop(client))


async def _once_started(task: NodeTask, client: Client, operation: Operation[T]) -> T:
    if task.node is None:
        await asyncio.shield(task.started())  # Cancelling this call must not cancel the start.
    return await operation(client)


def _run_on(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T], timeout: float = math.inf) -> T:
    """Block until the coroutine ends. It sees the calling thread's context variables, such as the current trace."""
    if running_loop() is loop:
        coroutine.close()
        raise UsageError(
            "bikesched.sync was called on bikesched's own event loop, and would block it for ever. "
            "In async code, leave out .sync and await the call"
        )
    future, deadline = asyncio.run_coroutine_threadsafe(coroutine, loop), time.monotonic() + timeout
    try:
        while True:
            with suppress(TimeoutError):
                future.exception(LIVENESS_INTERVAL)
                break
            if time.monotonic() > deadline:
                raise TimeoutError
            # A background loop never stops, but its thread may not have started it yet.
            if not loop.is_running() and all(loop is not b.loop for b in _BackgroundLoop.by_pid.values()):
                raise concurrent.futures.CancelledError
    except concurrent.futures.CancelledError:
        raise UsageError("bikesched, or the event loop that it was started on, stopped during this call") from None
    finally:
        with suppress(RuntimeError):  # The loop is closed.
            future.cancel()  # The call is still running after a timeout or Ctrl-C.
    return future.result()


class _BackgroundLoop:
    """An event loop in a thread, for programs that have none. A forked child makes its own."""

    by_pid: ClassVar[dict[int, _BackgroundLoop]] = {}

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._started: dict[Client, NodeTask | None] = {}
        # By owner. A client's fallback lasts until `stop`, and a node's until its watcher sees that the node has ended.
        self._fallbacks: dict[Client | NodeTask, asyncio.Task[Client]] = {}
        self._watchers: dict[NodeTask, asyncio.Task[None]] = {}

    @classmethod
    def of_this_process(cls) -> _BackgroundLoop:
        if (background := cls.by_pid.get(os.getpid())) is None:
            new = cls()
            if (background := cls.by_pid.setdefault(new._pid, new)) is new:
                threading.Thread(target=new._serve, name="bikesched-sync", daemon=True).start()
                atexit.register(new._at_exit)
            else:  # Another thread won the race.
                new.loop.close()
        return background

    async def start(self, client: Client, work: bool | None) -> None:
        await client.start(work)
        self._started[client] = client._lifecycle.task

    async def stop(self, client: Client) -> None:
        if (task := self._started.pop(client, None)) is not None and task is client._lifecycle.task:
            await client.stop()
        await self._stop_fallback(client)

    async def run_on_fallback(self, owner: Client | NodeTask, client: Client, operation: Operation[T]) -> T:
        starting = self._fallbacks.get(owner)
        if starting is None or (starting.done() and starting.exception() is not None):
            starting = self._fallbacks[owner] = self.loop.create_task(_start_fallback(client))
        if isinstance(owner, NodeTask) and owner not in self._watchers:
            self._watchers[owner] = self.loop.create_task(self._stop_fallback_when_ended(owner))
        return await operation(await asyncio.shield(starting))

    def started_fallback(self, client: Client) -> Client | None:
        """Any thread may call this."""
        starting = self._fallbacks.get(client)
        if starting is None or not starting.done() or starting.cancelled() or starting.exception() is not None:
            return None
        return starting.result()

    async def _stop_fallback_when_ended(self, task: NodeTask) -> None:
        while not task.ended:
            await asyncio.sleep(LIVENESS_INTERVAL)
        await self._stop_fallback(task)
        del self._watchers[task]

    async def _stop_fallback(self, owner: Client | NodeTask) -> None:
        if (starting := self._fallbacks.pop(owner, None)) is not None:
            starting.cancel()
            await asyncio.wait([starting])
            if not starting.cancelled() and starting.exception() is None:
                await starting.result().stop()

    async def _close(self) -> None:
        for client in list(self._started):
            await self.stop(client)
        for watcher in self._watchers.values():
            watcher.cancel()
        for owner in list(self._fallbacks):
            await self._stop_fallback(owner)

    def _serve(self) -> None:
        # This frame keeps `self` alive in a forked child. Otherwise the child's garbage collector would close the
        # inherited connections, for the parent too.
        self.loop.run_forever()

    def _at_exit(self) -> None:
        if self._pid == os.getpid():
            _run_on(self.loop, self._close())


async def _start_fallback(client: Client) -> Client:
    fallback = client._unstarted_copy()
    await fallback.start(work=False)
    return fallback
