"""The code of a job that waits for another job through its handle, and so holds a slot and maybe a thread."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from uuid import UUID

from bikesched._base.errors import DatabaseUnavailable, UsageError
from bikesched._base.tasks import spawn
from bikesched._run.context import RunIdentity, remote_run, running, stepping
from bikesched._run.outcome import permanent
from bikesched._run.workers.thread_place import thread_place
from bikesched._store.jobs import JobStore

T = TypeVar("T")

CHECK_EVERY = 1.0  # seconds between looks at whether the other job has begun to wait for this one
USE_CHILDREN = "Use job.call(), job.map() or job.spawn() in an async handler, whose waits hold nothing"


def refuse_endless_wait(job_id: UUID, call: str, instead: str) -> None:
    """Raise if the calling code is part of that job, or holds something that it may need and that cannot be lent."""
    if (run := running.get() or remote_run.get()) is None or run.reported:
        return
    step = stepping.get()
    if run.id == job_id:
        problem = f"lasts until the job has ended, so the job itself cannot use it. {instead}"
    elif running.get() is None:
        problem = f"would hold a worker process, which the other job may need. {USE_CHILDREN}"
    elif step is not None and step._permit is not None and step._permit.holders:
        problem = f"would hold a place in a limit, which the other job may need. {USE_CHILDREN}"
    else:
        return
    raise permanent(UsageError(f"{call} {problem}"))


async def wait_for_job(store: JobStore, job_id: UUID, wait: Coroutine[Any, Any, T]) -> T:
    """Await `wait`, unless the caller is a job for which the other one waits. `store` is the handle's."""
    if (run := running.get()) is None:
        return await wait
    waiting, deadlock = spawn(wait), spawn(_until_awaited_by(store, run.id, job_id))
    try:
        with _noted(run, job_id):
            await asyncio.wait([waiting, deadlock], return_when=asyncio.FIRST_COMPLETED)
        if waiting.done():
            return waiting.result()
        deadlock.result()
        problem = f"job {job_id} is waiting for this job, so waiting for it through its handle would never end"
        raise permanent(UsageError(f"{problem}. Use handle.latest() or handle.info()"))
    finally:
        waiting.cancel()
        deadlock.cancel()


async def _until_awaited_by(store: JobStore, job_id: UUID, other: UUID) -> None:
    while True:
        await asyncio.sleep(CHECK_EVERY)
        with suppress(DatabaseUnavailable):  # a reader waits out an outage
            if await store.is_awaited_by(job_id, other):
                return


@contextmanager
def _noted(run: RunIdentity, job_id: UUID) -> Iterator[None]:
    """Note the wait on the caller's node, and lend its thread's place. The handle may be of another node and loop."""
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
