"""The reads of `bikesched.admin`: finding jobs, and listing nodes, queues, events and the rest."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Iterable
from datetime import datetime
from functools import partial
from typing import Any, Unpack, get_args
from uuid import UUID

from bikesched._app import streams
from bikesched._app.admin.filters import FurtherFilters, JobFilter, checked, name_of, optional, trimmed
from bikesched._app.admin.paging import MAX_PAGE, page_of
from bikesched._app.admin.searching import search_terms
from bikesched._base import arguments as check
from bikesched._base.arguments import Key
from bikesched._base.errors import InvalidArgument, JobNotFound
from bikesched._model.admin import Counts, EventInfo, Page
from bikesched._model.audit import AuditEntry, AuditKind
from bikesched._model.info import JobInfo, JobState
from bikesched._model.job_detail import HeldJob, HistoryEntry, JobDetail, StepAttempt
from bikesched._model.limit_info import LimitInfo
from bikesched._model.mailbox_info import MailboxInfo, MessageInfo
from bikesched._model.mailboxes import Mailbox, mailbox_of
from bikesched._model.overview import (
    FailureGroup,
    GroupBacklog,
    Known,
    NodeInfo,
    QueueInfo,
)
from bikesched._model.recurring import RecurringInfo
from bikesched._model.shared_limits import Limit
from bikesched._model.streams import Item, Retracted, Stream, StreamInfo, stream_of
from bikesched._model.typed import TypedEvent, TypedJob
from bikesched._node.node import Node
from bikesched._store.admin import AdminStore, Cursor
from bikesched._store.admin_limits import list_limits


class AdminReads:
    """The calls of `Admin` that find and list things."""

    def __init__(self, node: Callable[[], Node]) -> None:
        self._node = node

    async def now(self) -> datetime:
        """The database's time, which decides when anything is due."""
        return await self._store.now()

    async def jobs(
        self,
        state: str | Iterable[str] | None = None,
        name: str | TypedJob[Any, Any] | None = None,
        queue: str | None = None,
        reference: Key | None = None,
        limit: int = 50,
        after: str | None = None,
        before: str | None = None,
        **filters: Unpack[FurtherFilters],
    ) -> Page[JobInfo]:
        """A page of the matching jobs, newest first, without their steps. It takes every keyword of `JobFilter`.

        A job that `error` finds by one of its steps comes with its steps.
        """
        chosen = checked({"state": state, "name": name, "queue": queue, "reference": reference, **filters})
        read = partial(self._store.list_jobs, chosen)
        return await page_of(read, lambda job: Cursor(job.created_at, job.id), limit, after, before)

    async def search(self, text: Key, limit: int = 50, **filters: Unpack[JobFilter]) -> list[JobInfo]:
        """The jobs that a person may mean by `text`, parents first and then newest first.

        It finds an id, a short id, and a reference or idempotency key, also as `#4711` or `order 4711`. Failing that,
        it finds the start of a reference, or any part of a key among 20,000 recent jobs that match the filters.
        """
        chosen, limit = checked(filters), check.integer(limit, "limit", 1, MAX_PAGE)
        if (typed := optional(text, "text", check.key_of)) is None:
            return []
        return await self._store.search(chosen, search_terms(typed), limit)

    async def job(self, job_id: UUID | str, *, values: bool = True) -> JobDetail:
        """One job in full. `values=False` leaves out its payload and results. Raises `JobNotFound`."""
        job_id = check.job_id_of(job_id)
        if (detail := await self._store.job_detail(job_id, check.flag(values, "values"))) is None:
            raise JobNotFound(job_id)
        return detail

    async def history(self, job_id: UUID | str) -> list[HistoryEntry]:
        """Oldest first: what operators did to the job, and, where `history=` is set, its changes of state."""
        job_id = check.job_id_of(job_id)
        entries = await self._store.job_history(job_id)
        if not entries and await self._node().store.info(job_id) is None:
            raise JobNotFound(job_id)
        return entries

    async def attempts(self, job_id: UUID | str) -> list[StepAttempt]:
        """Each attempt of the job's steps and of their undoing, oldest first, also those from before a retry."""
        job_id = check.job_id_of(job_id)
        attempts = await self._store.list_attempts(job_id)
        if not attempts and await self._node().store.info(job_id) is None:
            raise JobNotFound(job_id)
        return attempts

    async def streams(self, job_id: UUID | str, *, recent: int = 0) -> list[StreamInfo]:
        """The job's first hundred streams by name, each with up to `recent` of its last items, or about 256 kB."""
        job_id, recent = check.job_id_of(job_id), check.integer(recent, "recent", 0, MAX_PAGE)
        return await streams.describe(self._node(), job_id, recent)

    def follow(
        self, job_id: UUID | str, stream: Stream[Any] | str, *, after: str | None = None
    ) -> AsyncGenerator[Item[str] | Retracted]:
        """As `JobHandle.stream`, but each value is JSON text, so that no type is needed."""
        name = stream_of(stream.strip() if isinstance(stream, str) else stream).name
        return streams.follow_stored(self._node(), check.job_id_of(job_id), name, after)

    async def counts(self, **filters: Unpack[JobFilter]) -> Counts:
        """How many matching jobs are in each state. Those above 100,000 may be estimates: see `Counts.estimated`."""
        chosen = checked(filters)
        return await self._store.count_jobs(chosen)

    async def suggest(self, text: Key) -> list[str]:
        """Up to ten references and idempotency keys that contain `text`, of recent jobs that have not succeeded."""
        return await self._store.similar_keys(check.key_of(text, "text"))

    async def known(self) -> Known:
        """The job names, queues and events that are in use, to tell a new or mistyped one."""
        return await self._store.known()

    async def failures(
        self, *, name: str | TypedJob[Any, Any] | None = None, queue: str | None = None
    ) -> list[FailureGroup]:
        """Failed jobs grouped by cause: the 200 largest groups among the newest 5,000, shared fairly among names."""
        states = (JobState.FAILED, JobState.COMPENSATION_FAILED)
        chosen = checked({"name": name, "queue": queue, "state": states})
        return await self._store.list_failures(chosen)

    async def held(self, *, name: str | TypedJob[Any, Any] | None = None, limit: int = 50) -> list[HeldJob]:
        """The jobs that are held because their handlers have changed, oldest first, each with the reason."""
        limit = check.integer(limit, "limit", 1, MAX_PAGE)
        return await self._store.list_held(None if name is None else name_of(name, "name"), limit)

    async def nodes(self) -> list[NodeInfo]:
        """The working nodes, live ones first."""
        return await self._store.list_nodes()

    async def queues(self) -> list[QueueInfo]:
        """Each queue's depth, age and pause, by name."""
        return await self._store.list_queues()

    async def limits(self, *, name: Limit | str | None = None, limit: int = 100) -> list[LimitInfo]:
        """Each limit's use, its pause and who waits, those with most waiters first. Of many keys it reads a sample."""
        chosen = optional(name.name if isinstance(name, Limit) else name, "name", name_of)
        return await list_limits(self._node().store, chosen, check.integer(limit, "limit", 1, MAX_PAGE))

    async def groups(
        self, *, name: str | TypedJob[Any, Any] | None = None, queue: str | None = None, limit: int = 10
    ) -> list[GroupBacklog]:
        """The groups that have the most due jobs, largest first. Past 20,000 scheduled jobs, it reads a sample."""
        chosen = checked({"name": name, "queue": queue, "state": JobState.SCHEDULED})
        return await self._store.largest_groups(chosen, check.integer(limit, "limit", 1, MAX_PAGE))

    async def recurring(
        self,
        *,
        name: str | TypedJob[Any, Any] | None = None,
        limit: int | None = None,
        after: Key | None = None,
        before: Key | None = None,
    ) -> list[RecurringInfo]:
        """The recurrences in the order of their ids: all, or the `limit` that come just `after` or `before` an id."""
        after, before = check.optional_key(after, "after"), check.optional_key(before, "before")
        if after is not None and before is not None:
            raise InvalidArgument("after and before cannot be given together")
        job_name, limit = optional(name, "name", name_of), check.optional_integer(limit, "limit") or check.MAX_INT
        if before is not None:
            least_id, limit = await self._store.recurrences_before(before, job_name, limit)
        else:
            least_id = "" if after is None else after + "\x01"  # The smallest id after it, since ids contain no NUL.
        return await self._node().store.recurrences.page(least_id, job_name, limit)

    async def events(
        self,
        *,
        name: str | TypedEvent[Any] | None = None,
        key: Key | None = None,
        reference: Key | None = None,
        limit: int = 50,
        after: str | None = None,
        before: str | None = None,
        values: bool = True,
    ) -> Page[EventInfo]:
        """A page of the events that are kept, newest first. It ends early at 8 MB of payloads, unless `values=False`
        leaves them out."""
        read = partial(
            self._store.list_events,
            optional(name, "name", name_of),
            optional(key, "key", check.key_of),
            optional(reference, "reference", check.key_of),
            check.flag(values, "values"),
        )
        return await page_of(
            read,
            lambda event: Cursor(event.published_at, event.id),
            limit,
            after,
            before,
            fits=lambda event: event.payload is not None or not values,
        )

    async def mailboxes(self, *, limit: int = 50) -> list[MailboxInfo]:
        """The mailboxes and keys with messages that are unread or in doubt, oldest first. It looks at up to 10,000."""
        return await self._store.list_mailboxes(limit=check.integer(limit, "limit", 1, MAX_PAGE))

    async def messages(
        self, mailbox: str | Mailbox[Any], key: Key, *, limit: int = 50, values: bool = True
    ) -> list[MessageInfo]:
        """A mailbox and key's messages in doubt, and then its unread ones in the order in which they will be taken."""
        limit = check.integer(limit, "limit", 1, MAX_PAGE)
        return await self._store.list_messages(*mailbox_and_key(mailbox, key), check.flag(values, "values"), limit)

    async def audit(
        self,
        *,
        kind: AuditKind | None = None,
        subject: Key | None = None,
        actor: str | None = None,
        job: UUID | str | None = None,
        limit: int = 50,
        after: str | None = None,
        before: str | None = None,
    ) -> Page[AuditEntry]:
        """A page of what operators did, newest first. Entries are kept for a year, also those of deleted jobs."""
        if (of_kind := optional(kind, "kind", check.name_of)) not in (None, *get_args(AuditKind)):
            raise InvalidArgument(f"kind must be one of {', '.join(get_args(AuditKind))}, not {of_kind!r:.50}")
        read = partial(
            self._store.list_audit,
            of_kind,
            optional(subject, "subject", check.key_of),
            optional(actor, "actor", check.key_of),
            optional(job, "job", check.job_id_of),
        )
        return await page_of(read, lambda entry: Cursor(entry.at, entry.id), limit, after, before)

    @property
    def _store(self) -> AdminStore:
        return AdminStore(self._node().store)


def mailbox_and_key(mailbox: object, key: object) -> tuple[str, str]:
    return mailbox_of(trimmed(mailbox) or mailbox).name, check.key_of(trimmed(key) or key, "key")
