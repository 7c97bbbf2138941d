"""Where a user's function runs. Handlers, steps, fallbacks, compensations and failure handlers are all called here."""

from __future__ import annotations

import inspect
import math
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import anyio
import anyio.to_thread

from bikesched._codec.annotations import is_async

Mode = Literal["loop", "thread"]


class Executor:
    """Calls users' functions for one node."""

    __slots__ = ("_threads",)

    def __init__(self) -> None:
        # Slots already bound the threads. anyio's default limiter is the web framework's, and must not be used up.
        self._threads = anyio.CapacityLimiter(math.inf)

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], mode: Mode | None = None) -> Awaitable[Any]:
        """Without a `mode`, a coroutine function runs on the event loop, and any other callable in a thread.

        Handlers pass "loop": they are known to be async, even under a decorator that is a plain function.
        """
        if mode == "loop" or (mode is None and is_async(fn)):
            return fn(*args)  # type: ignore[no-any-return]
        return self._call_in_thread(fn, args)

    async def _call_in_thread(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        value = await anyio.to_thread.run_sync(fn, *args, abandon_on_cancel=True, limiter=self._threads)
        return await value if inspect.isawaitable(value) else value
