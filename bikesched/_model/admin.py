"""The records that `bikesched.admin` returns, and the actions that it takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Annotated, Generic, Literal, TypeVar
from uuid import UUID

from pydantic import AfterValidator

from bikesched._base.errors import ErrorInfo
from bikesched._codec.envelope import unwrap
from bikesched._model.info import EXACT_UP_TO, JobInfo, JobState, StepKind, StepState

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

Obstacle = Literal["dead_node", "unhandled", "paused", "diverged", "map", "unique", "group", "concurrency", "rate"]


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
class MissedEvent:
    """An event with the name and key that a step waits for, which that step does not take.

    Attributes:
        why: `too_early`: from before the job, or before `since`. `taken_by_another`: another job had it before this
            one was created. `taken_already`: by another step of this job. `too_late`: after the deadline.
            `expired`: past its `ttl`.
    """

    step: str
    id: UUID
    name: str
    key: str
    published_at: datetime
    why: Literal["too_early", "taken_by_another", "taken_already", "too_late", "expired"]


@dataclass(frozen=True, slots=True)
class Wait:
    """Something that a job waits for.

    Attributes:
        kind: A due job waits for a `slot`, or for a `permit` of its map, unique key or group. `delay` is the time it
            was scheduled for, and `retry` the pause after a failed attempt of the job or of a step.
        until: When it ends at the latest, if it has an end.
        step: The step that waits, if one does.
    """

    kind: Literal["slot", "permit", "delay", "retry", "sleep", "event", "poll", "children"]
    since: datetime
    until: datetime | None
    step: str | None


@dataclass(frozen=True, slots=True)
class StepAttempt:
    """One attempt of a step, or one wait. `ended_at` is None while it waits, and `error` has no traceback."""

    step: str
    kind: StepKind
    attempt: int
    state: StepState
    started_at: datetime
    ended_at: datetime | None
    error: ErrorInfo | None


@dataclass(frozen=True, slots=True)
class JobDetail:
    """One job in full, with the reasons why it is not running.

    Attributes:
        as_of: The database's time when this was read.
        max_attempts: None if the handler's own setting applies.
        node: The name of the node that is running it.
        payload: As the serializer wrote it, as is `result`. Both are None with `values=False`.
        step_results: The start of each, up to 4,000 characters, by step name.
        obstacles: What holds it up besides its own waits: its node is dead (`dead_node`), no live node handles it
            (`unhandled`), its queue is `paused`, it is blocked on the concurrency of a `map`, on its `unique` key or
            on its `group`'s limit, its name's `concurrency` is used up, or its name has a `rate`. Or it
            is held, because its handler has `diverged` from what the job has done.
        divergence: If it is held: the steps in question, and the ways out.
        children: How many it has in each state.
        waits: What it waits for, and since when. Empty while it runs, and once it has ended.
        deleting: An operator has deleted it, and it goes when it, or its parent, has been undone.
    """

    info: JobInfo
    as_of: datetime
    max_attempts: int | None
    node: str | None
    node_id: UUID | None
    payload: ValueText | None
    result: ValueText | None
    step_results: Mapping[str, ValueText]
    obstacles: tuple[Obstacle, ...]
    missed_events: tuple[MissedEvent, ...]
    children: Mapping[JobState, int]
    divergence: str | None
    waits: tuple[Wait, ...]
    deleting: bool


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    """Either a change to `state`, or an `action` that `actor` took. The fields of the other kind are None.

    Attributes:
        node: The node's name, or its id once it has left.
        error: Of the attempt that failed before this change.
    """

    at: datetime
    state: JobState | None
    attempt: int | None
    node: str | None
    error: ErrorInfo | None
    action: Action | Literal["resolve"] | None
    actor: str | None
    reason: str | None


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """A working node. One that stops is removed at once, and a dead one after an hour.

    Attributes:
        running: How many of its `slots` were in use at its last heartbeat, `seen_at`.
        queues: None if it works on all.
        schema_version: The version of the tables that its release was made for.
    """

    id: UUID
    name: str
    pid: int
    slots: int
    running: int
    queues: tuple[str, ...] | None
    handlers: tuple[str, ...]
    started_at: datetime
    seen_at: datetime
    alive: bool
    schema_version: int


@dataclass(frozen=True, slots=True)
class QueueInfo:
    """A queue that has live jobs, a handler or a pause. Counts above 100,000 may be estimates.

    Attributes:
        due: Its depth: the jobs whose time has come, except those blocked on the limit of a group or a map.
        oldest_due_age: For how many seconds the oldest of them has been due. None if there is none.
        scheduled: How many jobs are in that state, due or not. Likewise `running` and `waiting`.
        paused_until: None if it is not paused, or is paused until it is resumed.
        paused_by: Who paused it, at `paused_at`.
        nodes: How many live nodes work on it.
        held: How many of the waiting jobs are held, because their handlers have changed.
    """

    name: str
    due: int
    oldest_due_age: float | None
    scheduled: int
    running: int
    waiting: int
    paused: bool
    paused_until: datetime | None
    paused_by: str | None
    paused_at: datetime | None
    nodes: int
    held: int


@dataclass(frozen=True, slots=True)
class EventInfo:
    """A published event.

    Attributes:
        taken_at: When a job first took it.
        payload: As the serializer wrote it. None with `values=False`.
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


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """Jobs of one name that ended in one state for one cause: their errors differ only in ids, counts and times.

    Attributes:
        error_group: An opaque id of the cause. With `name` and `state`, it is the filter for these jobs.
        at_least: There were too many failures to read them all, so `count` and `first_at` cover only the newest.
        example: The error of the job that failed last, `example_id`.
    """

    name: str
    state: JobState
    error_group: str
    count: int
    at_least: bool
    example: str
    example_id: UUID
    first_at: datetime
    last_at: datetime


@dataclass(frozen=True, slots=True)
class Activity:
    """What all nodes did in the period that starts `at`.

    Attributes:
        started: Runs started. A job with waits or retries has several.
        failed: Failed attempts of jobs, as `failed_steps` are of steps.
        queue_delay: The mean seconds from due to started. If nothing started, for how long the oldest job that is
            still due had been at the period's end, or None.
    """

    at: datetime
    started: int
    succeeded: int
    failed: int
    failed_steps: int
    queue_delay: float | None


@dataclass(frozen=True, slots=True)
class Backlog:
    """The due jobs of one name in one queue, and for how many seconds the oldest has been due."""

    name: str
    queue: str
    due: int
    oldest_due_age: float


@dataclass(frozen=True, slots=True)
class NameStatistics:
    """How the jobs of one name are doing.

    Attributes:
        failing: Its newest ended job has failed, or in the period at least five attempts failed, and a tenth of all.
        failed: How many of its jobs are `failed` or `compensation_failed` now.
        due: How many are due now, the oldest for `oldest_due_age` seconds.
        started: Runs started in the period. The fields below are of the period too.
        median_run_time: In seconds and within 10%, as is `p95_run_time`, over the last 15 minutes in which it ran.
        succeeded_trend: The successes in each part of the period, oldest first.
        failure_trend: Likewise the failed attempts, of jobs and of steps.
    """

    name: str
    failing: bool
    failed: int
    due: int
    oldest_due_age: float | None
    started: int
    succeeded: int
    failed_attempts: int
    failed_steps: int
    median_run_time: float | None
    p95_run_time: float | None
    succeeded_trend: tuple[int, ...]
    failure_trend: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Known:
    """The job names that a handler declares, the queues in use, and the events that are kept or awaited."""

    names: tuple[str, ...]
    queues: tuple[str, ...]
    events: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class HeldJob:
    """A job whose handler no longer comes to where the job had got to.

    Attributes:
        divergence: The steps in question, and the ways out.
    """

    id: UUID
    name: str
    reference: str | None
    divergence: str


@dataclass(frozen=True, slots=True)
class Attention:
    """The problems that need an operator. It is false if there are none.

    Attributes:
        compensation_failed: How many jobs could not be undone.
        unhandled: Due jobs that no live node would take.
        paused_queues: When each pause ends, or None.
        held: How many jobs of each name are held, because their handlers have changed.
        failing: The names whose jobs are failing, worst first.
        behind: Jobs that a live node would take, and that have been due for over five minutes.
    """

    compensation_failed: int
    unhandled: tuple[Backlog, ...]
    paused_queues: Mapping[str, datetime | None]
    dead_nodes: tuple[NodeInfo, ...]
    held: Mapping[str, int]
    failing: tuple[NameStatistics, ...]
    behind: tuple[Backlog, ...]
    no_live_node: bool

    def __bool__(self) -> bool:
        return any(getattr(self, field.name) for field in fields(self))
