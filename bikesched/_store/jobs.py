"""What callers ask of the store. Each request waits out an outage for `statement_timeout`, and then raises."""

from __future__ import annotations

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Protocol, TypeVar
from uuid import UUID

from pydantic import TypeAdapter

from bikesched._codec.concealing import Concealer
from bikesched._codec.serialization import Codecs
from bikesched._model.audit import Call
from bikesched._model.info import JobInfo
from bikesched._model.mailboxes import NewMessage
from bikesched._model.new_jobs import JobBatch, NewEvent, NewJobs
from bikesched._store.batcher import SKIPPED, Batcher, Skipped
from bikesched._store.database import Database
from bikesched._store.held import when_free
from bikesched._store.inserts import Holders, insert_events, insert_jobs
from bikesched._store.mailboxes import Sent, insert_messages
from bikesched._store.pool import KeyBusy
from bikesched._store.recurrences import RecurrenceStore
from bikesched._store.retries import RetryChange, retry_job
from bikesched._store.session import Session
from bikesched._store.watch import watch_jobs

T = TypeVar("T")
R = TypeVar("R")

_ROW_WEIGHT = 400  # bytes that a job adds to a batch's weight, besides its payload


class LocalWorker(Protocol):
    """The part of the same node that runs jobs."""

    def after_write(self) -> None:
        """Called after a commit that may have made work for it."""

    def insert_and_claim(self, session: Session, jobs: NewJobs) -> Awaitable[Holders] | None:
        """Store the jobs and claim them in one commit, or return None to have them stored as usual."""


class JobStore:
    def __init__(
        self, database: Database, timeout: float, history: float | None, worker: LocalWorker | None, codecs: Codecs
    ) -> None:
        pool = database.for_callers
        self.codecs = codecs
        self.callers = database.callers
        self.history = history
        self.recurrences = RecurrenceStore(pool, self.callers, timeout, self.after_write, codecs.texts)
        self._worker = worker
        self._pool = pool
        self._for_reports = database.for_reports
        self._timeout = timeout
        self._new_jobs = Batcher(pool, self._insert_jobs, timeout, brief=True)
        self._new_events = Batcher(pool, self._insert_events, timeout, brief=True)
        self._new_messages = Batcher(pool, self._insert_messages, timeout, width=1)  # one at a time keeps their order
        self._cancels: Batcher[tuple[UUID, str | None, bool], bool] = Batcher(pool, self._cancel, timeout, width=1)
        self._infos = Batcher(pool, self._describe, timeout)

    async def close(self, timeout: float) -> None:
        batchers: list[Batcher[Any, Any]] = [
            self._new_jobs,
            self._new_events,
            self._new_messages,
            self._cancels,
            self._infos,
        ]
        await asyncio.gather(self.recurrences.close(timeout), *(batcher.close(timeout) for batcher in batchers))

    async def run(self, operation: Callable[[Session], Awaitable[T]]) -> T:
        """Run an operation that is safe to repeat."""
        return await self._pool.run(operation, time.monotonic() + self._timeout)

    async def report(self, query: Callable[[Session], Awaitable[T]]) -> T:
        """As `run`, for a query that may be slow. Such queries leave a connection for the other calls."""
        return await self._for_reports.run(query, time.monotonic() + self._timeout)

    async def write(self, operation: Callable[[Session], Awaitable[T]]) -> T:
        """Run an operation that is safe to repeat, and that may make work for the node."""
        result = await self.run(operation)
        self.after_write()
        return result

    async def write_when_free(self, operation: Callable[[Session], Awaitable[T]], what: str) -> T:
        """As `write`, for an operation that gives way to a lock on `what`. Waiting for it is no sign of bad health."""
        return await when_free(lambda: self.write(operation), self._timeout, what)

    def after_write(self) -> None:
        if self._worker is not None:
            self._worker.after_write()

    async def schedule(self, jobs: JobBatch, connection: object) -> Holders:
        if connection is not None:
            return (await insert_jobs(await self.callers.session(connection), [jobs], self.history))[0]
        try:
            return await self._new_jobs.submit(jobs, sum(map(len, jobs.payloads)) + _ROW_WEIGHT * len(jobs.options))
        except KeyBusy:
            return await self._wait_for_key(self._insert_jobs, jobs)

    async def publish(self, event: NewEvent, connection: object) -> UUID | None:
        if connection is not None:
            return (await insert_events(await self.callers.session(connection), [event]))[0]
        try:
            return await self._new_events.submit(event, len(event.payload))
        except KeyBusy:
            return await self._wait_for_key(self._insert_events, event)

    async def send(self, message: NewMessage, connection: object) -> Sent | None:
        if connection is not None:
            return (await insert_messages(await self.callers.session(connection), [message], self.history))[0]
        try:
            return await self._new_messages.submit(message, message.weight)
        except KeyBusy:
            return await self._wait_for_key(self._insert_messages, message, "the mailbox or the idempotency_key")

    async def cancel(self, job_id: UUID, reason: str | None, compensate: bool) -> bool:
        return await self._cancels.submit((job_id, reason, compensate))

    async def retry(self, job_id: UUID, options: Mapping[str, object], call: Call) -> list[RetryChange]:
        send = partial(retry_job, job_id=job_id, options=options, call=call.id, actor=call.actor)
        return await self.write_when_free(send, "the job, one of its children or its recurrence")

    async def plan_retry(self, job_id: UUID, options: Mapping[str, object]) -> list[RetryChange]:
        return await self.run(partial(retry_job, job_id=job_id, options=options, call=None, actor=None))

    async def is_awaited_by(self, job_id: UUID, other: UUID) -> bool:
        return bool(await self.run(lambda session: session.value("is_awaited_by", job_id, other)))

    async def info(self, job_id: UUID) -> JobInfo | None:
        text = await self._infos.submit(job_id)
        return None if text is None else job_info(text, self.codecs.texts)

    async def _wait_for_key(
        self, send: Callable[[Session, list[T]], Awaitable[Sequence[R]]], item: T, what: str = "the idempotency_key"
    ) -> R:
        """Resend an item until its idempotency key is free. It goes alone, so that it delays no other caller."""

        def resend(session: Session) -> Awaitable[Sequence[R]]:
            session.resent = True
            return send(session, [item])

        return (await when_free(lambda: self.run(resend), self._timeout, what))[0]

    async def _insert_jobs(self, session: Session, groups: list[JobBatch]) -> list[Holders]:
        if self._worker and len(groups) == 1 and (shortcut := self._worker.insert_and_claim(session, groups[0])):
            return [await shortcut]
        holders = await insert_jobs(session, groups, self.history)
        self.after_write()
        return holders

    async def _insert_events(self, session: Session, events: list[NewEvent]) -> Sequence[UUID | None]:
        holders = await insert_events(session, events)
        self.after_write()
        return holders

    async def _insert_messages(self, session: Session, messages: list[NewMessage]) -> list[Sent | None]:
        # A message may wait for its batch, and then for a key, each for the timeout.
        sent = await insert_messages(session, messages, self.history, resent_for=2 * self._timeout + 10)
        self.after_write()
        return sent

    async def _cancel(self, session: Session, requests: list[tuple[UUID, str | None, bool]]) -> list[bool | Skipped]:
        alike: defaultdict[tuple[str | None, bool], list[UUID]] = defaultdict(list)
        for job_id, reason, compensate in requests:
            alike[reason, compensate].append(job_id)
        cancelled: set[UUID] = set()
        locked: set[UUID] = set()
        for (reason, compensate), ids in alike.items():
            [row] = await session.call("try_cancel", ids, self.codecs.texts.conceal_reason(reason), compensate)
            cancelled.update(row["cancelled"])
            locked.update(row["skipped"])
        if session.resent:  # the try whose answer was lost may have ended them
            rows = await watch_jobs(session, [job_id for job_id, _, _ in requests])
            cancelled.update(row["id"] for row in rows if row["state"] == "cancelled")
        self.after_write()
        return [job_id in cancelled or (job_id in locked and SKIPPED) for job_id, _, _ in requests]

    async def _describe(self, session: Session, ids: list[UUID]) -> list[str | None]:
        found = {row["id"]: row["info"] for row in await session.call("describe", ids)}
        return [found.get(job_id) for job_id in ids]


def job_info(text: str, texts: Concealer) -> JobInfo:
    """Parse the output of `bikesched_job_json`."""
    fields = json.loads(text)
    fields["metadata"] = json.loads(fields["metadata"])
    fields["cancel_reason"] = texts.reveal_reason(fields["cancel_reason"])
    fields["progress"] = texts.reveal_progress(fields["progress"])
    for record in (fields, *fields["steps"]):
        record["error"] = texts.reveal_optional_error(record["error"])
    return _info_adapter().validate_python(fields)


@cache
def _info_adapter() -> TypeAdapter[JobInfo]:
    return TypeAdapter(JobInfo)
