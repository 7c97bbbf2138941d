"""The reads of `bikesched.admin` that sum up all jobs: activity, statistics, and what needs attention."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from typing import Any

from bikesched._app.admin.filters import name_of, optional
from bikesched._app.admin.paging import MAX_PAGE
from bikesched._app.admin.reading import AdminReads
from bikesched._base import arguments as check
from bikesched._base.arguments import Duration
from bikesched._base.errors import InvalidArgument
from bikesched._model.info import JobState
from bikesched._model.overview import (
    Activity,
    Attention,
    Backlog,
    NameStatistics,
)
from bikesched._model.typed import TypedJob

BEHIND_AFTER = 300  # seconds for which a job has been due
UNREAD_FOR = 3600.0  # seconds, after which a message that its mailbox's holder has not taken needs attention
FAILING_PERIOD = 900  # seconds over which `attention` counts failed attempts


class AdminOverview(AdminReads):
    """The calls of `Admin` behind the overview."""

    async def activity(
        self, *, period: Duration = timedelta(minutes=1), points: int = 60, name: str | TypedJob[Any, Any] | None = None
    ) -> list[Activity]:
        """The last `points` periods up to now, oldest first. Nodes report with each heartbeat, and a day is kept.

        The activity of one `name` is kept by the minute.
        """
        points = check.integer(points, "points", 1, MAX_PAGE)
        return await self._store.list_activity(_period(period), points, optional(name, "name", name_of))

    async def statistics(
        self, name: str | TypedJob[Any, Any] | None = None, *, period: Duration = timedelta(hours=1), points: int = 12
    ) -> list[NameStatistics]:
        """How each job name is doing, worst first: by failures, then by backlog age, then by run time."""
        job_name, points = optional(name, "name", name_of), check.integer(points, "points", 1, 1440)
        return _ranked(
            await self._store.name_statistics(job_name, _period(period), points), await self._store.backlog()
        )

    async def attention(self) -> Attention:
        """What needs an operator: jobs that fail or are stuck, unread messages, pauses, and dead nodes."""
        store = self._store
        nodes, pauses, backlog = await store.list_nodes(), await store.list_pauses(), await store.backlog()
        unhandled = await store.unhandled_backlog()
        stuck = {(part.name, part.queue) for part in unhandled}
        statistics = _ranked(await store.name_statistics(None, FAILING_PERIOD, 15), backlog)
        return Attention(
            compensation_failed=(await self.counts(state=JobState.COMPENSATION_FAILED))[JobState.COMPENSATION_FAILED],
            unhandled=tuple(unhandled),
            paused_queues=pauses,
            dead_nodes=tuple(node for node in nodes if not node.alive),
            held=await self._store.count_held(),
            failing=tuple(name for name in statistics if name.failing),
            behind=tuple(
                part
                for part in backlog
                if part.oldest_due_age > BEHIND_AFTER
                and part.queue not in pauses
                and (part.name, part.queue) not in stuck
            ),
            no_live_node=not any(node.alive for node in nodes),
            unread=tuple(await store.list_mailboxes(stuck_after=UNREAD_FOR)),
        )


def _period(period: object) -> float:
    if not 1 <= (seconds := check.seconds(period, "period")) <= 86_400:
        raise InvalidArgument(f"period must be from a second to a day, not {seconds:g} seconds")
    return seconds


def _ranked(statistics: list[NameStatistics], backlog: list[Backlog]) -> list[NameStatistics]:
    """The statistics with their backlogs, worst first."""
    by_name = {entry.name: entry for entry in statistics}
    for part in backlog:
        if entry := by_name.get(part.name):
            age = max(entry.oldest_due_age or 0, part.oldest_due_age)
            by_name[part.name] = replace(entry, due=entry.due + part.due, oldest_due_age=age)

    def severity(entry: NameStatistics) -> tuple[float, ...]:
        failures, age = entry.failed_attempts + entry.failed_steps, entry.oldest_due_age or 0
        return entry.failing, age > BEHIND_AFTER, failures, entry.failed, age, entry.p95_run_time or 0

    return sorted(sorted(by_name.values(), key=lambda entry: entry.name), key=severity, reverse=True)
