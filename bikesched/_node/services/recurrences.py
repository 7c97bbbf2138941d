"""Starting an occurrence of each recurrence that is due."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cache
from uuid import UUID

from bikesched._base.errors import MAX_MESSAGE, storable
from bikesched._codec.concealing import MARK
from bikesched._model.ids import new_id
from bikesched._model.observations import JobScheduled
from bikesched._model.recurring import NewRecurrence
from bikesched._node.services.service import Service
from bikesched._node.services.timers import LONGEST_SLEEP
from bikesched._recurrence.stored import load_recurrence
from bikesched._recurrence.ticks import Missed, Tick, plan_tick
from bikesched._run.node_context import NodeContext
from bikesched._store.batcher import MAX_WEIGHT
from bikesched._store.held import StillHeld, when_free
from bikesched._store.pool import FOREVER
from bikesched._store.recurrences import set_recurrences
from bikesched._store.ticks import (
    DueRecurrence,
    PlannedTick,
    PlanningFailure,
    due_recurrences,
    report_recurrences,
    store_ticks,
)

logger = logging.getLogger("bikesched")

SKIP_FOR = 60.0  # seconds, after which a rule that failed is tried again: its module may have been imported since


class Recurrences(Service):
    """Stores the recurrences on this node's handlers, and ticks those and the ones set at run time.

    Attributes:
        declared: The ids of the recurrences on this node's handlers, once they are stored.
        skipped: The revisions that this node cannot plan, each with the time of its next try.
    """

    purpose = "start recurring jobs"

    def __init__(
        self, context: NodeContext, node_id: UUID, history: float | None, after_write: Callable[[], None]
    ) -> None:
        super().__init__()
        self.declared: list[str] = []
        self.skipped: dict[UUID, float] = {}
        self._context = context
        self._pool = context.database.for_engine
        self._node_id = node_id
        self._history = history
        self._after_write = after_write

    async def declare(self, deadline: float = FOREVER, timeout: float = 0) -> bool:
        """Store the recurrences of new handlers. Returns False if one stayed locked for longer than `timeout`."""
        known = set(self.declared)
        new = [
            NewRecurrence.build(self._context.builder, name, handler.timing, handler.job, handler.payload, {})
            for name, handler in self._context.handlers.items()
            if handler.timing is not None and name not in known
        ]
        if not new:
            return True
        with suppress(StillHeld):
            await when_free(
                lambda: self._pool.run(lambda session: set_recurrences(session, new, self._node_id), deadline),
                timeout,
            )
            self.declared += [recurrence.id for recurrence in new]
            self.wake()
            return True
        return False

    async def work(self) -> float | None:
        now = time.monotonic()
        self.skipped = {revision: retry_at for revision, retry_at in self.skipped.items() if retry_at > now}
        due = await self._pool.run(lambda session: due_recurrences(session, self.declared, list(self.skipped)))
        if due.batch and await self._tick(due.batch, due.now):
            self.pause(blocked=False)
            return 0
        # What is due and was not ticked is held by a caller's transaction, or by another node that is ticking it.
        waits = (LONGEST_SLEEP, due.next_in, self.pause(blocked=due.any_due))
        return min(wait for wait in waits if wait is not None)

    async def _tick(self, due: list[DueRecurrence], now: datetime) -> bool:
        """Returns whether that changed anything."""
        plans, failures = _plan(due, now)
        if failures:
            await self._report(failures)
        if not plans:
            return True
        job_ids = [new_id() for _ in plans]
        ticked = await self._pool.run(lambda session: store_ticks(session, self._history, plans, job_ids))
        self._after_write()
        if self._context.observers:
            for tick in ticked:
                if (job_id := tick["job_id"]) is not None:
                    self._context.observers.tell(JobScheduled(UUID(int=job_id.int), tick["name"], tick["queue"]))
        return bool(ticked)

    async def _report(self, failures: list[PlanningFailure]) -> None:
        texts = self._context.builder.codecs.texts
        failures = [each._replace(error=texts.conceal(each.error, each.error.partition(": ")[0])) for each in failures]
        for recurrence_id, revision, stored in failures:
            error = stored.partition(MARK)[0]
            self.skipped[revision] = time.monotonic() + SKIP_FOR
            logger.error("this node cannot plan the recurrence %r, and leaves it to others: %s", recurrence_id, error)
        await self._pool.run(lambda session: report_recurrences(session, failures))


def _plan(due: list[DueRecurrence], now: datetime) -> tuple[list[PlannedTick], list[PlanningFailure]]:
    """Plan the next tick of as many recurrences as fit in one statement."""

    @cache  # those that fall due together mostly share their rule
    def plan(rule: str, missed: Missed, next_at: datetime, until: datetime | None) -> Tick:
        return plan_tick(load_recurrence(rule), missed, next_at, now, until)

    plans, failures, weight = [], [], 0
    for row in due:
        try:
            if row["requested_at"] is not None:
                tick = Tick(row["requested_at"], row["next_at"])
            else:
                tick = plan(row["rule"], row["missed"], row["next_at"], row["until"])
        except Exception as error:
            message = storable(f"{type(error).__name__}: {error}", MAX_MESSAGE)
            failures.append(PlanningFailure(row["id"], row["revision"], message))
            continue
        plans.append(PlannedTick(row["id"], row["revision"], *tick))
        if (weight := weight + row["weight"]) > MAX_WEIGHT:
            break
    return plans, failures
