"""Reading the recurrences that are due, and storing their occurrences."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, TypedDict, cast
from uuid import UUID

from bikesched._recurrence.ticks import Missed
from bikesched._store.session import Session


class DueRecurrence(TypedDict):
    id: str
    revision: UUID
    rule: str
    missed: Missed
    next_at: datetime
    until: datetime | None
    requested_at: datetime | None  # when `run_now` asked for an extra occurrence
    weight: int  # roughly the bytes of the job that it makes


@dataclass(slots=True)
class DueRecurrences:
    batch: list[DueRecurrence]
    now: datetime
    any_due: bool  # including those that are left out of the batch because they are locked
    next_in: float | None  # seconds until the next one that is not due yet


class PlannedTick(NamedTuple):
    id: str
    revision: UUID
    run_for: datetime | None  # None to move on without an occurrence
    next_at: datetime | None


class PlanningFailure(NamedTuple):
    id: str
    revision: UUID
    error: str


class StoredTick(TypedDict):
    job_id: UUID | None  # None if it made no job
    name: str
    queue: str


async def due_recurrences(session: Session, declared: list[str], skipped: list[UUID]) -> DueRecurrences:
    """`declared` are the ids of those on the node's handlers, and `skipped` the revisions that it cannot plan."""
    *batch, last = await session.call("due_recurrences", declared, skipped)
    return DueRecurrences(cast(list[DueRecurrence], batch), last["moment"], last["any_due"], last["next_in"])


async def store_ticks(
    session: Session, history: float | None, ticks: list[PlannedTick], job_ids: list[str]
) -> list[StoredTick]:
    """Returns a row for each tick that counted: one whose recurrence has changed since it was read does not."""
    return cast(list[StoredTick], await session.call("tick", history, *zip(*ticks, strict=True), job_ids))


async def report_recurrences(session: Session, failures: list[PlanningFailure]) -> None:
    await session.call("report_recurrences", *zip(*failures, strict=True))
