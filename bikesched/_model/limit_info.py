"""What `bikesched.admin` says of limits."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Literal
from uuid import UUID


@dataclass(frozen=True, slots=True)
class LimitWaiter:
    """A step that waits in line for a limit. `name` is its job's."""

    job_id: UUID
    name: str
    step: str
    cost: int
    since: datetime


@dataclass(frozen=True, slots=True)
class LimitInfo:
    """A `Limit`, one key's copy of it, or a handler's `rate` and `concurrency`.

    Attributes:
        used: How much of `rate_count` the last `rate_per` seconds have taken. It is more when overdrawn.
        running: How many places of `concurrency` are taken. Like `used`, it includes what busy nodes have in reserve.
        waiting: The steps that need it and wait, counted up to 10,000. For a handler, its due jobs.
        longest_wait: The seconds that the first of them has waited.
        waiters: The first ten steps.
    """

    kind: Literal["limit", "handler"]
    name: str
    key: str | None
    rate_count: int | None
    rate_per: float | None
    used: int | None
    concurrency: int | None
    running: int | None
    paused_until: datetime | None
    waiting: int
    longest_wait: float | None
    waiters: tuple[LimitWaiter, ...]
