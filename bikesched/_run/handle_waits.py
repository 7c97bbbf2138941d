"""The code of a job that waits for another job through its handle, and so holds a slot and maybe a thread."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

from bikesched._run.context import running
from bikesched._run.workers.thread_place import thread_place


@contextmanager
def waiting_for(job_id: UUID) -> Iterator[None]:
    """Note the wait on the caller's node, and lend its thread's place. The handle may be of another node and loop."""
    if (run := running.get()) is None:
        yield
        return
    waits, key, place = run.node.handle_waits, object(), thread_place.get()
    waits[key] = run.id, job_id, time.monotonic()
    if place is not None:
        place.count_waits(1)
    try:
        yield
    finally:
        del waits[key]
        if place is not None:
            place.count_waits(-1)
