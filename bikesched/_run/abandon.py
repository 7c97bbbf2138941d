"""Giving up on a task that ignores its cancellation."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from bikesched._base.frames import awaiting_frames

logger = logging.getLogger("bikesched")

GRACE = 3.0  # seconds that a cancelled handler or step has to wind down

# For each task that awaits a step with a timeout, the task in which the step's function runs.
delegates: dict[asyncio.Task[Any], asyncio.Task[Any]] = {}
_abandoned: set[asyncio.Task[Any]] = set()  # the loop holds tasks only weakly


def abandon_task(task: asyncio.Task[Any], owner: str) -> None:
    """Log where the task is stuck, and let the process exit without it."""
    tasks = [task, delegates[task]] if task in delegates else [task]
    if tasks[-1] not in _abandoned:
        frames = (frame for each in tasks for frame in awaiting_frames(each))
        where = "".join(f"\n  {frame.f_code.co_filename}:{frame.f_lineno}" for frame in frames)
        logger.warning("%s ignores its cancellation, and is abandoned%s", owner, where)
    for each in tasks:
        _abandoned.add(each)
        each.add_done_callback(_abandoned.discard)
        # asyncio.run() waits for every task in all_tasks(), and only this function takes one out. Despite its
        # underscore, it is documented, under "Extending asyncio".
        asyncio._unregister_task(each)
