"""Deleting, a batch at a time, what is past its retention."""

from __future__ import annotations

from datetime import datetime
from typing import TypedDict, cast

from bikesched._store.session import Session

BATCH = 1000


class ExpiredBucket(TypedDict):
    """The jobs of one state, name and queue, of which some may be past their retention."""

    state: str
    name: str
    queue: str
    retention: float


async def expired_buckets(session: Session) -> tuple[list[ExpiredBucket], int]:
    """Also returns how many index entries it read that vacuum cannot remove yet."""
    *buckets, last = await session.call("expired_buckets")
    return cast(list[ExpiredBucket], buckets), last["dead_entries"]


async def vacuum_is_held_back(session: Session) -> bool:
    return bool(await session.value("vacuum_is_held_back"))


async def expire_jobs(session: Session, bucket: ExpiredBucket, since: datetime) -> datetime | None:
    """Delete a batch of those created since then. Returns the `since` of the next batch, or None at the end."""
    arguments = bucket["state"], bucket["name"], bucket["queue"], bucket["retention"], since
    return cast(datetime | None, await session.value("expire_jobs", *arguments, session.batch_size(BATCH)))


async def expire_rest(session: Session) -> bool:
    """Delete a batch of everything but jobs. Returns whether there may be more."""
    more = await session.checking_clock().value("expire_rest", session.batch_size(BATCH))
    return bool(await session.value("expire_event_payloads") or more)
