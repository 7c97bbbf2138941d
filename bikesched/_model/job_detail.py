"""What `bikesched.admin` says of one job: its waits, its attempts and its history."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal
from uuid import UUID

from bikesched._base.errors import ErrorInfo
from bikesched._model.admin import Action, ValueText
from bikesched._model.info import JobInfo, JobState, StepKind, StepState
from bikesched._model.mailbox_info import MailboxInfo

Obstacle = Literal["dead_node", "unhandled", "paused", "diverged", "map", "unique", "group", "concurrency", "rate"]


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
        limit: The name of the `Limit` that lacks room for that step.
    """

    kind: Literal["slot", "permit", "delay", "retry", "sleep", "event", "message", "poll", "children", "limit"]
    since: datetime
    until: datetime | None
    step: str | None
    limit: str | None = None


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
        payload: As the serializer wrote it, as is `result`. `Encrypted` values are decrypted, with their secrets
            masked. Both are None with `values=False`.
        step_results: The start of each, up to 4,000 characters, by step name.
        obstacles: What holds it up besides its own waits: its node is dead (`dead_node`), no live node handles it
            (`unhandled`), its queue is `paused`, it is blocked on the concurrency of a `map`, on its `unique` key or
            on its `group`'s limit, its name's `concurrency` is used up, or its name or group has a `rate`.
            Or it is held, because its handler has `diverged` from what the job has done.
        divergence: If it is held: the steps in question, and the ways out.
        children: How many it has in each state.
        waits: What it waits for, and since when. Empty while it runs, and once it has ended.
        deleting: An operator has deleted it, and it goes when it, or its parent, has been undone.
        mailboxes: Those that it holds or has held, up to 100.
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
    mailboxes: tuple[MailboxInfo, ...]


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
class HeldJob:
    """A job whose handler no longer comes to where the job had got to.

    Attributes:
        divergence: The steps in question, and the ways out.
    """

    id: UUID
    name: str
    reference: str | None
    divergence: str
