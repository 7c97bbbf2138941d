"""Pausing and resuming queues."""

from __future__ import annotations

from datetime import datetime

from bikesched._model.audit import Call
from bikesched._store.jobs import JobStore


async def pause_queue(
    store: JobStore, call: Call, queue: str, until: datetime | None, seconds: float | None, reason: str | None
) -> None:
    """Pause it until a time, for some seconds, or, given neither, until it is resumed."""
    await _control(store, *call, "pause", queue, until, seconds, store.codecs.texts.conceal_reason(reason))


async def resume_queue(store: JobStore, call: Call, queue: str) -> None:
    await _control(store, *call, "resume", queue, None, None, None)


async def _control(store: JobStore, *arguments: object) -> None:
    await store.write_when_free(
        lambda session: session.giving_way().call("control_queue", *arguments), "the queue's pause"
    )
