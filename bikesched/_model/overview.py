"""What `bikesched.admin` says of the whole installation: nodes, queues, failures and statistics."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from uuid import UUID

from bikesched._model.info import JobState
from bikesched._model.mailbox_info import MailboxInfo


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
class GroupBacklog:
    """The due jobs of one group of one job name, also those that wait for the group's permit.

    Attributes:
        estimated: The backlog was too large to read, so `due` and `oldest_due_age` come from a sample.
        oldest_due_age: For how many seconds the oldest of them has been due.
    """

    name: str
    group: str
    due: int
    estimated: bool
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
    """The job names and queues that are in use, and the events that are kept or awaited."""

    names: tuple[str, ...]
    queues: tuple[str, ...]
    events: tuple[str, ...]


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
        unread: Up to 100 mailboxes with messages that are in doubt, that have no holder to take them, or that their
            holder has left unread for an hour.
    """

    compensation_failed: int
    unhandled: tuple[Backlog, ...]
    paused_queues: Mapping[str, datetime | None]
    dead_nodes: tuple[NodeInfo, ...]
    held: Mapping[str, int]
    failing: tuple[NameStatistics, ...]
    behind: tuple[Backlog, ...]
    no_live_node: bool
    unread: tuple[MailboxInfo, ...]

    def __bool__(self) -> bool:
        return any(getattr(self, field.name) for field in fields(self))
