"""Starting the engine's own tasks, and finding the event loop of a thread."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")


def spawn(work: Coroutine[Any, Any, T], context: Context | None = None) -> asyncio.Task[T]:
    """Bypasses the loop's task factory, as an eager one would run the task before the caller has stored it."""
    return asyncio.Task(work, loop=asyncio.get_running_loop(), context=context)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
