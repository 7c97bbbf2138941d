"""Where a user's function runs: on the event loop, in a worker thread or in a worker process."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from bikesched._codec.annotations import is_async
from bikesched._run.workers.capacity import Wait
from bikesched._run.workers.hooks import WorkerHooks
from bikesched._run.workers.processes import Processes
from bikesched._run.workers.threads import Caller, Threads

Mode = Literal["loop", "thread", "process"]


def handler_mode(fn: Callable[..., object]) -> Mode:
    """A handler is async even under a decorator that is a plain function."""
    return "loop" if is_async(fn) or is_async(inspect.unwrap(fn)) else "thread"


class Executor:
    """Calls steps, fallbacks, compensations and blocking handlers for one node."""

    __slots__ = ("_before", "processes", "threads")

    def __init__(
        self,
        threads: int | None,
        processes: int | None,
        hooks: WorkerHooks,
        before: Callable[[Caller], Awaitable[None]],
    ) -> None:
        """`before` is awaited ahead of each call in a thread or a process."""
        self._before = before
        self.threads = Threads(threads, hooks)
        self.processes = Processes(processes, hooks)

    def call(
        self, fn: Callable[..., Any], args: tuple[Any, ...], mode: Mode | None, caller: Caller, wait: Wait
    ) -> Awaitable[Any]:
        """Without a `mode`, a coroutine function runs on the event loop, and any other callable in a thread."""
        if mode is None and is_async(fn):
            return fn(*args)  # type: ignore[no-any-return]
        return self._call_in_worker(fn, args, mode, caller, wait)

    async def close(self) -> None:
        await self.threads.close()
        await self.processes.close()

    async def _call_in_worker(
        self, fn: Callable[..., Any], args: tuple[Any, ...], mode: Mode | None, caller: Caller, wait: Wait
    ) -> Any:
        await self._before(caller)
        if mode == "process":
            value, error = await self.processes.call(fn, args, wait)
        else:
            value, error = await self.threads.call(fn, args, caller, wait)
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value
