"""Pausing and resuming queues."""

from __future__ import annotations

from datetime import datetime

from bikesched._model.audit import Call
from bikesched._store.jobs import JobStore


async def pause_queue(
    store: JobStore, call: Call, queue: str, until: datetime | None, seconds: float | None, reason: str | None
) -> None:
    """Pause it until a time, for some seconds, or, given neither, until it is resumed."""
    await store.write(lambda session: session.call("control_queue", *call, "pause", queue, until, seconds, reason))


async def resume_queue(store: JobStore, call: Call, queue: str) -> None:
    await store.write(lambda session: session.call("control_queue", *call, "resume", queue, None, None, None))
