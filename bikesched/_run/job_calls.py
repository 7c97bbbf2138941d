"""Calling the methods of a run's `Job` from a thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Awaitable
from typing import Any

from bikesched._base.errors import Suspended, UsageError
from bikesched._run.outcome import permanent


def async_job(run: Any) -> object:
    """The run's `Job`, also if its handler was given a `BlockingJob`."""
    return getattr(run.job, "_job", run.job)


def call_job(run: Any, method: str, *args: object, **options: object) -> None:
    """Make the call on the node's loop, and wait for it. It does nothing once the run has its outcome."""
    loop = run.node.steps.loop

    async def call() -> None:
        if run.outcome is None:
            try:
                if isinstance(result := getattr(async_job(run), method)(*args, **options), Awaitable):
                    await result
            except Suspended:
                raise asyncio.CancelledError from None

    if asyncio._get_running_loop() is loop:
        raise permanent(UsageError(f"this {method}() would block the event loop. There, use `await job.{method}()`"))
    if run.outcome is None:
        try:
            asyncio.run_coroutine_threadsafe(call(), loop).result()
        except concurrent.futures.CancelledError:
            raise Suspended from None
