"""Where a task is waiting."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from types import FrameType
from typing import Any


def awaiting_frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """The frames of the task's chain of awaits, outermost first. `Task.get_stack` gives only the first."""
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
