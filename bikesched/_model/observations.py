"""The records that observers get. Each is sent after its change is stored, by the node that made it."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal
from uuid import UUID

from bikesched._base.arguments import wrong_type
from bikesched._base.errors import ErrorInfo
from bikesched._codec.concealing import Concealer
from bikesched._model.info import StepKind

logger = logging.getLogger("bikesched")

RunOutcome = Literal[
    "succeeded", "retrying", "failed", "cancelled", "suspended", "postponed", "released", "unwound", "lost", "held",
    "restarted",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class JobScheduled:
    """A job was stored. With `connection=`, the caller's transaction may still roll it back."""

    job_id: UUID
    name: str
    queue: str | None


@dataclass(frozen=True, slots=True)
class EventPublished:
    """An event was stored. With `connection=`, the caller's transaction may still roll it back."""

    event_id: UUID
    name: str
    key: str


@dataclass(frozen=True, slots=True)
class MessageSent:
    """A message was stored. With `connection=`, the caller's transaction may still roll it back."""

    message_id: UUID
    mailbox: str
    key: str


@dataclass(slots=True)
class RunStarted:
    """A node claimed a job, `queue_delay` seconds after it was due."""

    job_id: UUID
    name: str
    queue: str
    attempt: int
    queue_delay: float


@dataclass(slots=True)
class RunEnded:
    """A run of `run_time` seconds is over.

    Attributes:
        outcome: `released` is a job handed back by a node that stops or has no slot for it, `unwound` the end of its
            compensations and failure handler, `lost` a run whose job had gone to another node, and `held` a replay
            that no longer comes to where its job had got to.
        exception: What failed the attempt, or why the job is held. A suspension is no failure, and has none.
    """

    job_id: UUID
    name: str
    queue: str
    attempt: int
    outcome: RunOutcome
    run_time: float
    exception: BaseException | None


@dataclass(slots=True)
class StepEnded:
    """One attempt of a step's function was recorded."""

    job_id: UUID
    name: str
    step: str
    kind: StepKind
    attempt: int
    run_time: float
    exception: BaseException | None


@dataclass(slots=True)
class ItemsEmitted:
    """A job has added `count` items to a stream. They may yet be retracted."""

    job_id: UUID
    name: str
    stream: str
    count: int


Observation = JobScheduled | ItemsEmitted | EventPublished | MessageSent | RunStarted | RunEnded | StepEnded
Observer = Callable[[Observation], object]


class Observers(list[Observer]):
    """The registered observers. Callers check that there are any before they build a record."""

    def __init__(self, observers: Iterable[Observer] = (), texts: Concealer | None = None) -> None:
        super().__init__(observers)
        self._texts = texts or Concealer(None)

    def add(self, observer: Observer) -> None:
        if not callable(observer) or inspect.iscoroutinefunction(observer):
            raise wrong_type("callback", "a plain function that returns quickly, with no async", observer)
        self.append(observer)

    def tell(self, record: Observation) -> None:
        for observer in self:
            try:
                observer(record)
            except BaseException as error:  # an observer must never make a job fail
                # As text, since logging would run the exception's own code, which may raise.
                info, texts = ErrorInfo.of(error), self._texts
                logger.error("observer %r failed with %s\n%s", observer, info.type, texts.logged_trace(info, error))
