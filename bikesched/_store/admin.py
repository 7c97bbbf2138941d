"""The reads behind `bikesched.admin`: one method for each SQL function."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

import asyncpg
from pydantic import TypeAdapter

from bikesched._model.admin import Counts, EventInfo
from bikesched._model.audit import AuditEntry, Call
from bikesched._model.info import JobInfo, JobState
from bikesched._model.job_detail import HeldJob, HistoryEntry, JobDetail, StepAttempt
from bikesched._model.mailbox_info import MailboxInfo, MessageInfo
from bikesched._model.overview import (
    Activity,
    Backlog,
    FailureGroup,
    GroupBacklog,
    Known,
    NameStatistics,
    NodeInfo,
    QueueInfo,
)
from bikesched._store.jobs import JobStore, job_info

T = TypeVar("T")

JOBS_AT_ONCE = 128  # With the largest metadata, that many jobs make 8 MB.

Filters = Mapping[str, Any]  # The keywords of `JobFilter`, already checked.


class Cursor(NamedTuple):
    """The sort key of the last row that a page has read."""

    time: datetime
    id: UUID


class Slice(NamedTuple):
    """Up to `limit` rows of a list, from its start or after a cursor."""

    newest_first: bool
    limit: int
    after: Cursor | None

    def arguments(self) -> tuple[object, ...]:
        return self.newest_first, self.limit, *(self.after or (None, None))


class SearchTerms(NamedTuple):
    """The arguments of bikesched_search, which says what each is for."""

    typed: str
    id_start: str | None
    id_end: str
    spellings: list[str]
    number: str | None
    patterns: list[str]


class AdminStore:
    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._codecs = store.codecs
        self._texts = store.codecs.texts

    async def now(self) -> datetime:
        [row] = await self._call("now")
        moment: datetime = row["bikesched_now"]
        return moment

    async def list_jobs(self, filters: Filters, part: Slice) -> list[JobInfo]:
        """The jobs of a slice. One statement scans only so many jobs that do not match, so it may take several."""
        jobs: list[JobInfo] = []
        while True:
            batch = part._replace(limit=min(part.limit, JOBS_AT_ONCE))
            [row] = await self._call("list_jobs", filter_json(filters), *batch.arguments())
            jobs += map(self._job_info, row["jobs"] if part.newest_first else reversed(row["jobs"]))
            part = Slice(part.newest_first, part.limit - len(row["jobs"]), _cursor(row))
            if part.limit == 0 or part.after is None:
                return jobs

    async def search(self, filters: Filters, terms: SearchTerms, limit: int) -> list[JobInfo]:
        return [self._job_info(row["info"]) for row in await self._call("search", filter_json(filters), *terms, limit)]

    async def known(self) -> Known:
        [known] = await self._records(Known, "known")
        return known

    async def find_ids(self, filters: Filters, limit: int, after: Cursor | None) -> tuple[list[UUID], Cursor | None]:
        """Oldest first, with the cursor to continue from. The scan is bounded, so even an empty list may have one."""
        [row] = await self._call("find", filter_json(filters), False, limit, *(after or (None, None)))
        return row["ids"], _cursor(row)

    async def job_detail(self, job_id: UUID, with_values: bool, as_stored: bool = False) -> JobDetail | None:
        """`as_stored` leaves its values encrypted, to be loaded and not shown."""
        if not (rows := await self._call("job_detail", job_id, with_values)):
            return None
        [row] = rows
        children = {state: count for state, count in (await self.count_jobs({"parent": job_id})).items() if count}
        related = {"children": children, "mailboxes": await self.list_mailboxes(job_id=job_id)}
        fields, shown = json.loads(row["detail"]), self._codecs.shown
        fields["divergence"] = self._texts.reveal_reason(fields["divergence"])
        if not as_stored:
            fields |= {name: fields[name] and shown(fields[name]) for name in ("payload", "result")}
            fields["step_results"] = {name: shown(text, preview=True) for name, text in fields["step_results"].items()}
        return _record(JobDetail, {**fields, "info": self._job_info(row["info"]), **related})

    async def job_history(self, job_id: UUID) -> list[HistoryEntry]:
        rows = await self._call("job_history", job_id)
        return [_record(HistoryEntry, self._revealed(row)) for row in rows]

    async def list_attempts(self, job_id: UUID) -> list[StepAttempt]:
        rows = await self._call("list_attempts", job_id)
        return [_record(StepAttempt, self._revealed(row)) for row in rows]

    async def count_jobs(self, filters: Filters) -> Counts:
        found = {row["state"]: row["count"] for row in await self._call("count_jobs", filter_json(filters))}
        return Counts({state: found.get(state, 0) for state in JobState})

    async def similar_keys(self, text: str) -> list[str]:
        return [row["key"] for row in await self._call("similar_keys", text)]

    async def list_failures(self, filters: Filters) -> list[FailureGroup]:
        groups = await self._records(FailureGroup, "list_failures", filter_json(filters))
        return [replace(group, example=self._texts.reveal_line(group.example)) for group in groups]

    async def count_held(self) -> dict[str, int]:
        return {row["name"]: row["count"] for row in await self._call("count_held")}

    async def list_held(self, name: str | None, limit: int) -> list[HeldJob]:
        jobs = await self._records(HeldJob, "list_held", name, limit)
        return [replace(job, divergence=self._texts.reveal(job.divergence)) for job in jobs]

    async def list_nodes(self) -> list[NodeInfo]:
        return await self._records(NodeInfo, "list_nodes")

    async def list_queues(self) -> list[QueueInfo]:
        return await self._records(QueueInfo, "list_queues")

    async def list_pauses(self) -> dict[str, datetime | None]:
        """When each paused queue resumes, or None if its pause has no end."""
        return {row["queue"]: row["until"] for row in await self._call("list_pauses")}

    async def recurrences_before(self, recurrence_id: str, name: str | None, limit: int) -> tuple[str, int]:
        """The first id and the length of the page of recurrences that ends just before that id."""
        [row] = await self._call("recurrences_before", recurrence_id, name, limit)
        return row["least_id"], row["count"]

    async def list_events(
        self, name: str | None, key: str | None, reference: str | None, with_values: bool, part: Slice
    ) -> list[EventInfo]:
        events = await self._records(EventInfo, "list_events", name, key, reference, with_values, *part.arguments())
        return [replace(event, payload=event.payload and self._codecs.shown(event.payload)) for event in events]

    async def list_mailboxes(
        self, job_id: UUID | None = None, stuck_after: float | None = None, limit: int = 100
    ) -> list[MailboxInfo]:
        return await self._records(MailboxInfo, "list_mailboxes", job_id, stuck_after, limit)

    async def list_messages(self, mailbox: str, key: str, with_values: bool, limit: int) -> list[MessageInfo]:
        messages = await self._records(MessageInfo, "list_messages", mailbox, key, with_values, limit)
        shown = self._codecs.shown_as_json
        return [replace(each, payload=each.payload and shown(each.payload, preview=True)) for each in messages]

    async def discard_messages(self, call: Call, mailbox: str, key: str, message_id: UUID | None) -> int:
        count: int = await self._store.write_when_free(
            lambda session: session.giving_way().value("discard_messages", *call, mailbox, key, message_id), "a message"
        )
        return count

    async def redeliver(self, call: Call, mailbox: str, key: str, message_id: UUID) -> bool:
        redelivered: bool = await self._store.write_when_free(
            lambda session: session.giving_way().value("redeliver", *call, mailbox, key, message_id), "a message"
        )
        return redelivered

    async def list_audit(
        self, kind: str | None, subject: str | None, actor: str | None, job_id: UUID | None, part: Slice
    ) -> list[AuditEntry]:
        rows = await self._call("list_audit", kind, subject, actor, job_id, *part.arguments())
        return [_record(AuditEntry, {**self._revealed(row), "detail": json.loads(row["detail"])}) for row in rows]

    async def list_activity(self, period: float, points: int, name: str | None) -> list[Activity]:
        return await self._records(Activity, "list_activity", period, points, name)

    async def name_statistics(self, name: str | None, period: float, points: int) -> list[NameStatistics]:
        """Each name's statistics, without its backlog, which `backlog` has."""
        rows = await self._call("name_statistics", name, period, points)
        return [_record(NameStatistics, {**row, "due": 0, "oldest_due_age": None}) for row in rows]

    async def backlog(self) -> list[Backlog]:
        return await self._records(Backlog, "backlog", False)

    async def largest_groups(self, filters: Filters, limit: int) -> list[GroupBacklog]:
        return await self._records(GroupBacklog, "largest_groups", filter_json(filters), limit)

    async def unhandled_backlog(self) -> list[Backlog]:
        """The due jobs that no live node has a handler for."""
        return await self._records(Backlog, "backlog", True)

    def _job_info(self, text: str) -> JobInfo:
        return job_info(text, self._texts)

    def _revealed(self, row: asyncpg.Record) -> dict[str, object]:
        """The row with its `error` and its `reason` readable, as far as it has those."""
        error = self._texts.reveal_optional_error(json.loads(row.get("error") or "null"))
        return {**row, "error": error, "reason": self._texts.reveal_reason(row.get("reason"))}

    async def _records(self, kind: type[T], function: str, *arguments: object) -> list[T]:
        return [_record(kind, dict(row)) for row in await self._call(function, *arguments)]

    async def _call(self, function: str, *arguments: object) -> list[asyncpg.Record]:
        return await self._store.report(lambda session: session.call(function, *arguments))


def filter_json(filters: Filters) -> str:
    """Checked filters as the JSON of a `bikesched_filter`."""
    fields = {**filters, "ids": filters.get("id"), "states": filters.get("state"), "id": None}
    fields["group_key"] = fields.pop("group", None)
    with suppress(ValueError):
        fields["search_id"] = UUID(filters.get("search", ""))
    return to_json(fields)


def to_json(fields: Mapping[str, object]) -> str:
    return json.dumps(fields, default=str, ensure_ascii=False)  # a SQL_ASCII database cannot read \u escapes


def _cursor(row: asyncpg.Record) -> Cursor | None:
    return None if row["past_time"] is None else Cursor(row["past_time"], row["past_id"])


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def _record(kind: type[T], fields: Mapping[str, object]) -> T:
    record: T = _adapter(kind).validate_python(fields)
    return record
