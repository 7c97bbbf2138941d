"""Waking the jobs that wait: for a time, or for an entry of the inbox."""

from __future__ import annotations

from datetime import datetime
from typing import Literal, TypedDict, cast

from bikesched._store.session import Session

BATCH = 1000

InboxState = Literal["more", "blocked", "shared", "busy", "done"]


class PromotedTimers(TypedDict):
    promoted: int
    reached: datetime | None  # the time of the last timer in the batch
    crowded: str | None  # the commonest lane of a batch that was full
    next_in: float | None  # seconds until the next timer


async def process_inbox(session: Session, with_put_off: bool = True) -> InboxState:
    """Work off one batch. Without `with_put_off`, it leaves the entries that have met a lock before.

    "blocked" means that entries are left whose jobs another transaction has locked, and "shared" that another
    transaction has taken the entries that are left. "busy" means that none is left, but many events came at once.
    """
    batch = session.batch_size(BATCH)
    return cast(InboxState, await session.checking_clock().value("process_inbox", batch, with_put_off))


async def promote_timers(session: Session, skip: tuple[datetime | None, list[str]] | None = None) -> PromotedTimers:
    """Fire a batch of due timers, oldest first. `skip` is a time to start from, and lanes to leave out."""
    [row] = await session.call("promote_timers", session.batch_size(BATCH), *(skip or ()))
    return cast(PromotedTimers, row)
