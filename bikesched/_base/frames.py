"""Where a task is waiting."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Iterator
from types import FrameType
from typing import Any

# What is awaited to advance an async generator. These have no attribute for it, so only the collector can tell which.
_GENERATOR_AWAITABLES = ("async_generator_asend", "async_generator_athrow", "anext_awaitable")


def awaiting_frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """The frames of the task's chain of awaits, outermost first. `Task.get_stack` gives only the first."""
    awaited: Any = task.get_coro()
    while True:
        if frame := getattr(awaited, "cr_frame", None):
            awaited = awaited.cr_await
        elif frame := getattr(awaited, "ag_frame", None):
            awaited = awaited.ag_await
        elif type(awaited).__name__ in _GENERATOR_AWAITABLES:
            awaited = gc.get_referents(awaited)[0]
            continue
        else:
            return
        yield frame
