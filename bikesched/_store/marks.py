"""Marks, and the jobs that are held or might be. See `sql/functions/marks.sql`."""

from __future__ import annotations

from typing import cast
from uuid import UUID

from bikesched._store.dispatch import ClaimedJob
from bikesched._store.session import Session


class ReplayableJob(ClaimedJob):
    """A row of `bikesched_replayable_jobs`: a job as a claim would give it."""

    queue: str


async def pin_mark(session: Session, job_id: UUID, run: int, steps: list[str]) -> None:
    """Keep the mark at these steps for the rest of the run, whatever the run records."""
    await session.call("pin_mark", job_id, run, steps)


async def was_interrupted(session: Session, job_id: UUID) -> bool | None:
    """Whether an earlier run may have begun a step without recording it. None if no run has said."""
    [row] = await session.call("was_interrupted", job_id)
    return cast("bool | None", row["interrupted"])


async def replayable_jobs(session: Session, ids: list[UUID]) -> list[ReplayableJob]:
    """Those of these jobs that have recorded steps, and whose handlers will run again."""
    return cast("list[ReplayableJob]", await session.call("replayable_jobs", ids))
