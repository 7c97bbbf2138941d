"""What the SQL functions announce with NOTIFY. A message is a word and its arguments, a line each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from uuid import UUID

from bikesched._store.lanes import PAST_ALL


@dataclass(slots=True)
class JobsDue:
    """A lane has new jobs to claim, whose sort keys are from `cursor` to `last`."""

    lane: str
    cursor: bytes
    last: bytes


@dataclass(slots=True)
class JobsEnded:
    """Jobs that somebody is watching have ended."""

    ids: Iterator[UUID]  # parsed on demand, since most nodes wait for none of them


@dataclass(slots=True)
class StreamsChanged:
    """Jobs that somebody is watching have emitted items, or retracted some."""

    ids: Iterator[UUID]


@dataclass(slots=True)
class CancelRequested:
    job_id: UUID
    run: int


@dataclass(slots=True)
class MessagesSent:
    addresses: list[str]


@dataclass(slots=True)
class EventsCame:
    """These running jobs have a wait for an event that was published."""

    job_ids: list[UUID]


@dataclass(slots=True)
class InboxFilled:
    """The inbox has new entries."""


@dataclass(slots=True)
class TimerSet:
    due_in: float


@dataclass(slots=True)
class RecurrenceSet:
    due_in: float


@dataclass(slots=True)
class LimitTimerSet:
    """A limit will have room for a step that waits for it."""

    due_in: float


@dataclass(slots=True)
class LimitFreed:
    """The limits of these names may let more jobs start."""

    names: list[str]


@dataclass(slots=True)
class RulesChanged:
    """A queue was paused or resumed, or a handler's limits have changed."""


@dataclass(slots=True)
class CallersOverlap:
    """Two callers' transactions were notifying at once."""


@dataclass(slots=True)
class ClockStepped:
    """A node has found that the database's clock was set."""


Notification = (
    JobsDue
    | JobsEnded
    | StreamsChanged
    | CancelRequested
    | MessagesSent
    | EventsCame
    | InboxFilled
    | TimerSet
    | RecurrenceSet
    | LimitFreed
    | LimitTimerSet
    | RulesChanged
    | CallersOverlap
    | ClockStepped
)


def parse_notification(message: str) -> Notification | None:
    """None for a message that this release does not know, which a newer schema may send."""
    match message.split("\n"):
        case ["lane", lane, cursor, last]:
            return JobsDue(lane, bytes.fromhex(cursor), bytes.fromhex(last) or PAST_ALL)
        case ["ended", *ids]:
            return JobsEnded(map(UUID, ids))
        case ["emitted", *ids]:
            return StreamsChanged(map(UUID, ids))
        case ["messages", *addresses]:
            return MessagesSent(addresses)
        case ["events", *ids]:
            return EventsCame([UUID(each) for each in ids])
        case ["inbox", *_]:
            return InboxFilled()
        case ["timer", due_in]:
            return TimerSet(float(due_in))
        case ["recurrence", due_in]:
            return RecurrenceSet(float(due_in))
        case ["limits", due_in]:
            return LimitTimerSet(float(due_in))
        case ["room", *names]:
            return LimitFreed(names)
        case ["cancel", job_id, run]:
            return CancelRequested(UUID(job_id), int(run))
        case ["poll", *_]:
            return RulesChanged()
        case ["crowded", *_]:
            return CallersOverlap()
        case ["clock", *_]:
            return ClockStepped()
    return None
