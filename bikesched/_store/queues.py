"""Pausing and resuming queues."""

from __future__ import annotations

from datetime import datetime

from bikesched._store.jobs import JobStore


async def pause_queue(store: JobStore, queue: str, until: datetime | None, seconds: float | None) -> None:
    """Pause it until a time, for some seconds, or, given neither, until it is resumed."""
    await store.write(lambda session: session.call("pause_queue", queue, until, seconds))


async def resume_queue(store: JobStore, queue: str) -> None:
    await store.write(lambda session: session.call("resume_queue", queue))
