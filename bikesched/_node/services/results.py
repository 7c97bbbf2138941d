"""Waiting for jobs to end. However many callers wait, one query serves them all."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from uuid import UUID

from bikesched._base.errors import BikeschedError, JobNotFound, UsageError
from bikesched._model.info import JobState
from bikesched._node.services.answering import QUERY_TIMEOUT, AnsweringService
from bikesched._store.pool import Pool
from bikesched._store.watch import WatchedJob, watch_jobs

BATCH = 1000


@dataclass(slots=True)
class _Watch:
    ended: asyncio.Future[WatchedJob | BikeschedError]
    checked: asyncio.Event = field(default_factory=asyncio.Event)
    callers: int = 0


class Results(AnsweringService):
    purpose = "read the results of jobs"

    def __init__(self, pool: Pool, poll_interval: Callable[[], float]) -> None:
        super().__init__()
        self.watches: dict[UUID, _Watch] = {}
        self._pool = pool
        self._poll_interval = poll_interval
        self._stale: dict[UUID, None] = {}
        self._next_poll = 0.0
        self._closed: BikeschedError | None = None

    async def wait(self, job_id: UUID, timeout: float | None) -> WatchedJob:
        """Wait until the job has ended, and return how it did."""
        if self._closed is not None:
            raise self._closed
        if (watch := self.watches.get(job_id)) is None:
            watch = self.watches[job_id] = _Watch(self._loop.create_future())
            self.check([job_id])
        watch.callers += 1
        try:
            await asyncio.wait([watch.ended], timeout=timeout)
            if not watch.checked.is_set() and not watch.ended.done():
                with suppress(TimeoutError):
                    async with asyncio.timeout(QUERY_TIMEOUT):
                        await watch.checked.wait()
        finally:
            watch.callers -= 1
            if not watch.callers and self.watches.get(job_id) is watch:
                del self.watches[job_id]
        if not watch.ended.done():
            raise TimeoutError(f"job {job_id} has not ended within {timeout:g} s")
        if isinstance(row := watch.ended.result(), BikeschedError):
            raise row
        return row

    def check(self, job_ids: Iterable[UUID]) -> None:
        self._stale.update((job_id, None) for job_id in job_ids if job_id in self.watches)
        if self._stale:
            self.wake()

    def check_all(self) -> None:
        self.check(self.watches)

    def close(self) -> None:
        self._closed = UsageError("bikesched was stopped while this waited for a result")
        for job_id in list(self.watches):
            self._end(job_id, self._closed)

    async def work(self) -> float | None:
        if self._loop.time() >= self._next_poll:
            self._next_poll = self._loop.time() + self._poll_interval()
            self._stale.update(dict.fromkeys(self.watches))
        stale, self._stale = list(self._stale), {}
        unflagged = []
        for start in range(0, len(stale), BATCH):
            unflagged += await self._read(stale[start : start + BATCH])
        self._stale.update(dict.fromkeys(unflagged))
        self._next_poll = min(self._next_poll, self._loop.time() + self._poll_interval())
        return self.pause(blocked=bool(unflagged)) or (self._next_poll - self._loop.time() if self.watches else None)

    async def _read(self, ids: list[UUID]) -> list[UUID]:
        """Answer the callers whose jobs have ended. Returns the jobs that could not be flagged for a notification."""
        watches = {job_id: self.watches[job_id] for job_id in ids if job_id in self.watches}
        rows = {row["id"]: row for row in await self._pool.run(lambda session: watch_jobs(session, ids))}
        unflagged = []
        for job_id, watch in watches.items():
            if job_id in rows and rows[job_id]["left_out"]:
                self.check([job_id])
                continue
            watch.checked.set()
            if self.watches.get(job_id) is not watch:  # a watch that began after the query needs a newer answer
                continue
            if (row := rows.get(job_id)) is None:
                self._end(job_id, JobNotFound(job_id))
            elif JobState(row["state"]).ended:
                self._end(job_id, row)
            elif not row["watched"]:
                unflagged.append(job_id)
        return unflagged

    def _end(self, job_id: UUID, how: WatchedJob | BikeschedError) -> None:
        self.watches.pop(job_id).ended.set_result(how)
