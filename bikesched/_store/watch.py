"""Finding out how jobs have ended."""

from __future__ import annotations

from typing import TypedDict, cast
from uuid import UUID

from bikesched._store.session import Session


class WatchedJob(TypedDict):
    id: UUID
    state: str
    result: str
    error: str | None
    cancel_reason: str | None
    watched: bool  # False if a lock kept the flag from being set, so that the job's end will send no notification
    left_out: bool  # its result did not fit in this answer, so ask again


async def watch_jobs(session: Session, ids: list[UUID]) -> list[WatchedJob]:
    """Read those of the jobs that exist, and ask for a notification when each that has not ended does."""
    return cast(list[WatchedJob], await session.call("watch", ids))
