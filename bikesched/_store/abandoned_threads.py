"""The records of threads that outlive their attempts. See `abandoned_threads.sql`."""

from __future__ import annotations

from collections.abc import Collection
from uuid import UUID

from bikesched._store.session import Session

ALL_HOLDERS = 2**63 - 1


async def record_threads(session: Session, node_id: UUID, callers: Collection[tuple[UUID, str, str]]) -> int:
    """Replace the node's records. Returns how many it has now."""
    columns = ([caller[n] for caller in callers] for n in range(3))
    return int(await session.value("record_threads", node_id, *columns))


async def thread_runs_elsewhere(session: Session, node_id: UUID, caller: tuple[UUID, str, str]) -> bool:
    return bool(await session.value("thread_runs_elsewhere", node_id, *caller))


async def release_jobs(session: Session, node_id: UUID) -> None:
    """Release the jobs of a stopping node, except those that keep their places for threads."""
    await session.call("release_jobs", node_id)


async def release_parked_jobs(session: Session) -> None:
    await session.call("store_parked_outcomes")


async def keep_only_places(session: Session, node_id: UUID, holders: Collection[int]) -> None:
    """Free all other places that the node has in limits."""
    await session.checking_clock().call("free_lost_places", node_id, ALL_HOLDERS, list(holders))
