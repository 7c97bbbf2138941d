"""Finding jobs, seeing why they are stuck, and acting on them."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Unpack
from uuid import UUID

from bikesched._app.admin.filters import FurtherFilters, JobFilter, checked, format_cursor, name_of, parse_cursor
from bikesched._base import arguments as check
from bikesched._base.arguments import Duration, Key
from bikesched._base.errors import InvalidArgument, JobNotFound
from bikesched._model.admin import (
    ACTS_ON,
    Action,
    Activity,
    Attention,
    Counts,
    EventInfo,
    FailureGroup,
    HistoryEntry,
    JobDetail,
    NodeInfo,
    Page,
    QueueInfo,
)
from bikesched._model.info import JobInfo, JobState
from bikesched._model.recurring import RecurringInfo
from bikesched._model.typed import TypedEvent, TypedJob
from bikesched._node.node import Node
from bikesched._store.admin import AdminStore, Cursor
from bikesched._store.bulk_actions import BulkAction

logger = logging.getLogger("bikesched")

MAX_PAGE = 10_000


class Admin:
    """What `bikesched.admin` is. The web UI and the command line are built on it.

    `retry`, `cancel`, `run_now` and `delete` take the keywords of `JobFilter`, and need one of them or `all=True`.
    They work in batches, oldest first, on the jobs that existed when they were called, and return how many they
    changed. Each job's history names the `actor`, which is this node's name unless one is given.
    """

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
        **filters: Unpack[FurtherFilters],
    ) -> Page[JobInfo]:
        """A page of the matching jobs, newest first, without their steps. It takes every keyword of `JobFilter`.

        With an error filter, a page may have fewer than `limit` jobs and still a `next`.
        """
        chosen = checked({"state": state, "name": name, "queue": queue, "reference": reference, **filters})
        limit = check.integer(limit, "limit", 1, MAX_PAGE)
        cursor = parse_cursor(after)
        while True:
            jobs, cursor = await self._store.list_jobs(chosen, limit, cursor)
            if jobs or cursor is None:
                return Page(jobs, None if cursor is None else format_cursor(cursor))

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

    async def counts(self, **filters: Unpack[JobFilter]) -> Counts:
        """How many matching jobs are in each state. Those above 100,000 may be estimates: see `Counts.estimated`."""
        chosen = checked(filters)
        return await self._store.count_jobs(chosen)

    async def suggest(self, text: Key) -> list[str]:
        """Up to ten references and idempotency keys that contain `text`, of recent jobs that have not succeeded."""
        return await self._store.similar_keys(check.key_of(text, "text"))

    async def failures(
        self, *, name: str | TypedJob[Any, Any] | None = None, queue: str | None = None
    ) -> list[FailureGroup]:
        """Failed jobs grouped by error: the 200 largest groups among the newest 5,000, shared fairly among names."""
        states = (JobState.FAILED, JobState.COMPENSATION_FAILED)
        chosen = checked({"name": name, "queue": queue, "state": states})
        return await self._store.list_failures(chosen)

    async def nodes(self) -> list[NodeInfo]:
        """The working nodes, live ones first."""
        return await self._store.list_nodes()

    async def queues(self) -> list[QueueInfo]:
        """Each queue's depth, age and pause, by name."""
        return await self._store.list_queues()

    async def recurring(
        self, *, name: str | TypedJob[Any, Any] | None = None, limit: int | None = None, after: Key | None = None
    ) -> list[RecurringInfo]:
        """The recurrences in the order of their ids: all, or `limit` of those whose id comes `after` that one."""
        after = check.optional_key(after, "after")
        return await self._node().store.recurrences.page(
            "" if after is None else after + "\x01",  # The smallest id after it, since ids contain no NUL.
            None if name is None else name_of(name, "name"),
            check.optional_integer(limit, "limit") or check.MAX_INT,
        )

    async def events(
        self,
        *,
        name: str | TypedEvent[Any] | None = None,
        key: Key | None = None,
        reference: Key | None = None,
        limit: int = 50,
        after: str | None = None,
        values: bool = True,
    ) -> Page[EventInfo]:
        """A page of the events that are kept, newest first. `values=False` leaves out their payloads."""
        events = await self._store.list_events(
            None if name is None else name_of(name, "name"),
            check.optional_key(key, "key"),
            check.optional_key(reference, "reference"),
            check.flag(values, "values"),
            check.integer(limit, "limit", 1, MAX_PAGE) + 1,
            parse_cursor(after),
        )
        items = events[:limit]
        return Page(items, format_cursor(Cursor(items[-1].published_at, items[-1].id)) if len(events) > limit else None)

    async def activity(self, *, period: Duration = timedelta(minutes=1), points: int = 60) -> list[Activity]:
        """The last `points` whole periods, oldest first. Nodes report with each heartbeat, and a day is kept."""
        if not 1 <= (seconds := check.seconds(period, "period")) <= 86_400:
            raise InvalidArgument(f"period must be from a second to a day, not {seconds:g} seconds")
        return await self._store.list_activity(seconds, check.integer(points, "points", 1, MAX_PAGE))

    async def attention(self) -> Attention:
        """Failed compensations, due jobs that no node handles, paused queues and dead nodes."""
        return Attention(
            (await self.counts(state=JobState.COMPENSATION_FAILED))[JobState.COMPENSATION_FAILED],
            tuple(await self._store.unhandled_backlog()),
            await self._store.list_pauses(),
            tuple(node for node in await self.nodes() if not node.alive),
        )

    async def retry(self, *, all: bool = False, actor: str | None = None, **filters: Unpack[JobFilter]) -> int:
        """Let failed and cancelled jobs go on from where they stopped, as `handle.retry()` does."""
        return await self._act("retry", filters, all, actor)

    async def cancel(
        self,
        *,
        all: bool = False,
        actor: str | None = None,
        reason: str | None = None,
        compensate: bool = True,
        **filters: Unpack[JobFilter],
    ) -> int:
        """Cancel jobs that have not ended, as `handle.cancel()` does."""
        undo = check.flag(compensate, "compensate")
        return await self._act("cancel", filters, all, actor, check.reason_of(reason), undo)

    async def run_now(self, *, all: bool = False, actor: str | None = None, **filters: Unpack[JobFilter]) -> int:
        """End delays, sleeps and the pauses before retries and polls. Waits for events and children go on."""
        return await self._act("run_now", filters, all, actor)

    async def delete(self, *, all: bool = False, actor: str | None = None, **filters: Unpack[JobFilter]) -> int:
        """Delete jobs with their steps, and free their idempotency keys.

        A live job is first cancelled and undone. If that takes more than a few seconds, or a compensation fails, it
        stays and is not counted. So does an ended child whose parent may yet run or be retried,
        unless `id` names it.
        """
        return await self._act("delete", filters, all, actor, "it is being deleted")

    async def _act(
        self,
        action: Action,
        filters: Mapping[str, object],
        everything: bool,
        actor: str | None,
        reason: str | None = None,
        compensate: bool = True,
    ) -> int:
        node, given = self._node(), checked(filters)
        if not check.flag(everything, "all") and not given:
            raise InvalidArgument(f"{action} needs a filter, such as id= or state=; to mean every job, pass all=True")
        actor = node.context.node_name if actor is None else check.key_of(actor, "actor")
        began = await self.now()
        just_after = began + timedelta(microseconds=1)
        chosen = given | {
            "state": [state for state in given.get("state", JobState) if state in ACTS_ON[action]],
            "created_before": min(given.get("created_before", just_after), just_after),
        }
        bulk = BulkAction(node.store, action, chosen, began, actor, reason, compensate)
        count = await bulk.run(node.settings.statement_timeout)
        logger.info("%s of %d jobs by %r, matching %.500s", action, count, actor, json.dumps(given, default=str))
        return count

    @property
    def _store(self) -> AdminStore:
        return AdminStore(self._node().store)
