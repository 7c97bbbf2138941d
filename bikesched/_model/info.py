"""What can be read about a job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal
from uuid import UUID

from bikesched._base.errors import ErrorInfo

EXACT_UP_TO = 100_000  # a larger count of jobs is an estimate

StepKind = Literal[
    "step", "transaction", "poll", "now", "sleep", "event", "any_event", "publish", "emit",
    "call", "spawn", "map", "children", "no_return", "compensation", "failure_handler", "patch", "defaults",
    "receive", "send", "restart",
]  # fmt: skip
BOOKKEEPING = ("patch", "defaults")  # records that keep replays alike, and stand for no work of the job
StepState = Literal["waiting", "due", "succeeded", "failed", "timed_out"]


class JobState(StrEnum):
    """Where a job is in its life."""

    SCHEDULED = "scheduled"
    RUNNING = "running"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    COMPENSATION_FAILED = "compensation_failed"

    # Aliases, so that a state can be spelled as it is in SQL, in the UI and on the command line.
    scheduled = SCHEDULED
    running = RUNNING
    waiting = WAITING
    succeeded = SUCCEEDED
    failed = FAILED
    cancelled = CANCELLED
    compensation_failed = COMPENSATION_FAILED

    @property
    def ended(self) -> bool:
        """Whether a job in this state will not run again unless it is retried by hand."""
        return self not in (JobState.SCHEDULED, JobState.RUNNING, JobState.WAITING)


@dataclass(frozen=True, slots=True)
class Progress:
    """What a handler last reported with `job.progress`."""

    done: float
    total: float | None
    message: str | None


@dataclass(frozen=True, slots=True)
class Occurrence:
    """Which tick of a recurrence a job is. `number` counts from 1."""

    number: int
    due_at: datetime
    previous_due_at: datetime | None


@dataclass(frozen=True, slots=True)
class StepInfo:
    """One recorded step or wait.

    Attributes:
        state: `due` means that it will run again when the handler next reaches it.
        attempts: How often its function has run, not counting runs that a crash cut short.
        wake_at: While it is `waiting`: its deadline, or the time of its next try.
        events: The name and key of each event that it waits for.
        mailboxes: The name and key of each mailbox that it waits for.
        interrupted: It was cancelled before it had an outcome, by its handler or by the job's end. It is then `due`.
        compensable: It is undone if the job fails or is cancelled, by its `compensate=` or `abort=`.
        outcome_unknown: It may have had its effect, but gave no result, and has not been undone.
    """

    name: str
    kind: StepKind
    state: StepState
    attempts: int
    error: ErrorInfo | None
    started_at: datetime
    ended_at: datetime | None
    wake_at: datetime | None
    events: tuple[tuple[str, str], ...]
    compensable: bool
    outcome_unknown: bool
    mailboxes: tuple[tuple[str, str], ...]
    interrupted: bool


@dataclass(frozen=True, slots=True)
class JobInfo:
    """A job at one moment.

    Attributes:
        attempt: The attempt that is running, that runs next, or that ended the job.
        error: Why the latest failed attempt failed; None once the job has succeeded.
        run_at: When it was or will be due; None while it waits with no deadline.
        started_at: When its latest run started.
        compensating: It has failed or been cancelled, and is still being undone.
        restarts: How often it has called `job.restart`. `steps` are those since then.
    """

    id: UUID
    name: str
    queue: str
    state: JobState
    priority: int
    attempt: int
    error: ErrorInfo | None
    cancel_reason: str | None
    compensating: bool
    reference: str | None
    idempotency_key: str | None
    group: str | None
    parent_id: UUID | None
    recurrence_id: str | None
    created_at: datetime
    run_at: datetime | None
    started_at: datetime | None
    ended_at: datetime | None
    progress: Progress | None
    metadata: Mapping[str, object]
    steps: tuple[StepInfo, ...]
    restarts: int
