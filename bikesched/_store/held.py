"""Waiting for a row that a caller's open transaction holds."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from bikesched._base.errors import DatabaseError
from bikesched._store.pool import LONGEST_PAUSE, KeyBusy

T = TypeVar("T")


class StillHeld(DatabaseError):
    """The transaction has outlasted the wait."""


async def when_free(write: Callable[[], Awaitable[T]], timeout: float, what: str = "the recurrence") -> T:
    """Try again and again, with no connection in between, so that nobody else waits too."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while True:
        try:
            return await write()
        except KeyBusy:
            if time.monotonic() > deadline:
                raise StillHeld(f"{what} is held by another transaction that is still open") from None
        await asyncio.sleep(pause)
        pause = min(pause * 2, LONGEST_PAUSE)
