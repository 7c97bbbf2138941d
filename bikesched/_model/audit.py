"""The records of operators' actions: what one will change, what it stored, and who took it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, Self
from uuid import UUID, uuid4, uuid5

from pydantic import JsonValue

from bikesched._base.arguments import key_of
from bikesched._model.admin import Action
from bikesched._model.info import JobInfo, JobState

AuditKind = Literal["jobs", "queue", "recurrence", "event", "mailbox", "limit"]


class Call(NamedTuple):
    """One call of an action, and who made it. Of the calls with one id, only the first has an effect."""

    id: UUID
    actor: str

    @classmethod
    def of(cls, actor: object, node_name: str, token: object = None, *what: object) -> Call:
        """Calls share an id if they have the same `token`, and `what` they do is the same."""
        name = node_name if actor is None else key_of(actor, "actor")
        return cls(uuid4() if token is None else uuid5(UUID(int=0), ascii((key_of(token, "token"), what))), name)


@dataclass(frozen=True, slots=True)
class ErrorCount:
    """How many jobs failed for one cause, and the `Type: message` of one of them.

    Attributes:
        other_message: That of another of them, if their messages are not all the same.
    """

    message: str
    count: int
    other_message: str | None = None


class DeleteCount(int):
    """How many jobs `admin.delete` deleted.

    Attributes:
        pending: How many more go once they, or their parents, have been undone.
    """

    pending: int

    def __new__(cls, deleted: int, pending: int = 0) -> Self:
        count = super().__new__(cls, deleted)
        count.pending = pending
        return count


@dataclass(frozen=True, slots=True)
class Selection:
    """The jobs that an action will change, as `admin.select` counted them. It is kept for a day.

    Attributes:
        id: Pass it to the action as `selection`.
        states: How many of them are in each state.
        needed_by_parents: How many more match, but are not deleted because their parents may still need them.
        refused: How many more match, but would refuse the retry.
        messages: Their 20 most frequent causes of failure. Above 2,000 jobs, these are counted in a sample.
        examples: The ten oldest.
        partial: It stopped at its `limit`, and newer jobs may match too.
    """

    id: UUID
    action: Action
    states: Mapping[JobState, int]
    needed_by_parents: int
    refused: int
    messages: tuple[ErrorCount, ...]
    examples: tuple[JobInfo, ...]
    partial: bool = False

    @property
    def count(self) -> int:
        """How many jobs will change."""
        return sum(self.states.values())

    @property
    def live(self) -> int:
        """How many of them have not ended."""
        return sum(count for state, count in self.states.items() if not state.ended)

    @property
    def not_undone(self) -> int:
        """How many of them have a compensation that failed, so that some of their work still stands."""
        return self.states.get(JobState.COMPENSATION_FAILED, 0)


@dataclass(frozen=True, slots=True)
class Stored:
    """A job's, event's or message's id. `created` is False if its idempotency or unique key already had that one."""

    id: UUID
    created: bool


@dataclass(frozen=True, slots=True)
class AuditEntry:
    """One action that `actor` took.

    Attributes:
        subject: The queue's, event's or mailbox's name, or the recurrence's id. For jobs, the name they share.
        detail: The filters of an action on jobs, the end of a pause, or the like. Never a payload.
        count: How many jobs it changed, of which `job_ids` are the first hundred, or how many messages it discarded.
            Otherwise 1.
    """

    id: UUID
    at: datetime
    actor: str
    action: str
    kind: AuditKind
    subject: str | None
    detail: Mapping[str, JsonValue]
    reason: str | None
    count: int
    job_ids: tuple[UUID, ...]
