"""The actions of `bikesched.admin`, and the values that its lists are made of."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Generic, Literal, TypeVar
from uuid import UUID

from pydantic import AfterValidator

from bikesched._codec.envelope import unwrap
from bikesched._model.info import EXACT_UP_TO, JobState

T = TypeVar("T", covariant=True)

Action = Literal["retry", "cancel", "run_now", "accept_changes", "delete"]

# The states in which each action applies to a job.
ACTS_ON: Mapping[Action, tuple[JobState, ...]] = {
    "retry": (JobState.FAILED, JobState.CANCELLED, JobState.COMPENSATION_FAILED),
    "cancel": (JobState.SCHEDULED, JobState.RUNNING, JobState.WAITING),
    "run_now": (JobState.SCHEDULED, JobState.WAITING),
    "accept_changes": (JobState.SCHEDULED, JobState.RUNNING, JobState.WAITING),  # a held job may be on its next try
    "delete": tuple(JobState),
}


def without_envelope(stored: str) -> str:
    with suppress(ValueError):  # A truncated step result may end inside its envelope.
        return unwrap(stored)[0]
    return stored


def short_id(job_id: UUID) -> str:
    """An id's start and end. The start holds its time, which lets a search find it in a table of any size."""
    return f"{job_id.hex[:8]}-{job_id.hex[-6:]}"


ValueText = Annotated[str, AfterValidator(without_envelope)]


@dataclass(frozen=True)
class Page(Generic[T]):
    """Part of a list, newest first. Iterating over it gives its `items`.

    Attributes:
        next: Pass it as `after` for the next page. None on the last.
        previous: Pass it as `before` for the previous page. None on the first.
    """

    items: list[T]
    next: str | None
    previous: str | None = None

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)


class Counts(dict[JobState, int]):
    """How many jobs are in each state."""

    @property
    def estimated(self) -> frozenset[JobState]:
        """The states whose count is above 100,000, and so may be an estimate."""
        return frozenset(state for state, count in self.items() if count > EXACT_UP_TO)


@dataclass(frozen=True, slots=True)
class EventInfo:
    """A published event.

    Attributes:
        taken_at: When a job first took it.
        payload: As in `JobDetail`. None with `values=False`.
    """

    id: UUID
    name: str
    key: str
    reference: str | None
    idempotency_key: str | None
    published_at: datetime
    expires_at: datetime
    taken_at: datetime | None
    payload: ValueText | None
