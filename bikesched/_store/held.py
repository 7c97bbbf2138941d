"""Waiting for a row that a caller's open transaction holds."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from bikesched._base.backoff import Backoff
from bikesched._base.errors import DatabaseError
from bikesched._store.pool import LONGEST_PAUSE, KeyBusy

T = TypeVar("T")


class StillHeld(DatabaseError):
    """The row was still locked when the timeout passed."""


async def when_free(write: Callable[[], Awaitable[T]], timeout: float, what: str = "the recurrence") -> T:
    """Retry the write until the row is free. No connection is held between tries, so other callers do not wait."""
    deadline, backoff = time.monotonic() + timeout, Backoff(0.005, LONGEST_PAUSE)
    while True:
        try:
            return await write()
        except KeyBusy:
            if time.monotonic() > deadline:
                raise StillHeld(f"{what} is held by another transaction that is still open") from None
        await backoff.sleep()
