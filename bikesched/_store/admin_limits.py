"""Reading the use of limits, and ending their pauses."""

from __future__ import annotations

from pydantic import TypeAdapter

from bikesched._model.limit_info import LimitInfo
from bikesched._store.jobs import JobStore


async def list_limits(store: JobStore, name: str | None, limit: int) -> list[LimitInfo]:
    rows = await store.report(lambda session: session.call("list_limits", name, limit))
    return TypeAdapter(list[LimitInfo]).validate_json(f"[{','.join(row['info'] for row in rows)}]")


async def resume_limit(store: JobStore, name: str, key: str | None) -> bool | None:
    """Whether it was paused. None if no limit has that name."""
    resumed: bool | None = await store.run(lambda session: session.value("resume_limit", name, key))
    return resumed
