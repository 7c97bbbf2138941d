"""Giving up on a task that ignores its cancellation."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from bikesched._base.frames import awaiting_frames

logger = logging.getLogger("bikesched")

_abandoned: set[asyncio.Task[Any]] = set()  # the loop holds tasks only weakly


def abandon_task(task: asyncio.Task[Any], owner: str) -> None:
    """Log where the task is stuck, and let the process exit without it."""
    where = "".join(f"\n  {frame.f_code.co_filename}:{frame.f_lineno}" for frame in awaiting_frames(task))
    logger.warning("%s ignores its cancellation, and is abandoned%s", owner, where)
    _abandoned.add(task)
    task.add_done_callback(_abandoned.discard)
    # asyncio.run() waits for every task in all_tasks(), and only this function takes one out. Despite its underscore,
    # it is documented, under "Extending asyncio".
    asyncio._unregister_task(task)
