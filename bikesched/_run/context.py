"""Which job and step the calling code belongs to."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol
from uuid import UUID, uuid5

from bikesched._base.errors import UsageError
from bikesched._run.handler import Handler
from bikesched._run.node_context import NodeContext
from bikesched._store.dispatch import ClaimedJob


class RunIdentity(Protocol):
    """Which run of which job this is, and on which node."""

    id: UUID
    number: int
    claim: ClaimedJob
    handler: Handler
    node: NodeContext
    reported: bool  # the run is over


class CurrentStep:
    """The step whose function is running.

    Attributes:
        name: The step's name.
        attempt: Counts from 1.
    """

    __slots__ = ("_generation", "_job_id", "_postponed", "attempt", "name")

    def __init__(self, job_id: UUID, name: str, attempt: int, generation: int) -> None:
        self.name = name
        self.attempt = attempt
        self._job_id = job_id
        self._generation = generation
        self._postponed = False

    @property
    def key(self) -> str:
        """An idempotency key for other systems. It survives retries and crashes, until the step is undone."""
        return str(uuid5(self._job_id, f"{self._generation}:{self.name}"))


StepWrapper = Callable[[CurrentStep], AbstractContextManager[object]]

running: ContextVar[RunIdentity | None] = ContextVar("bikesched.run", default=None)
stepping: ContextVar[CurrentStep | None] = ContextVar("bikesched.step", default=None)


def current_step() -> CurrentStep:
    """The step that is running here. It works in a step's worker thread too."""
    if (step := stepping.get()) is None:
        raise UsageError("current_step() works only inside a function that job.step is running")
    return step


class LogFilter(logging.Filter):
    """Gives each record `node`, `job_id`, `job_name`, `job_attempt` and `step`; they are None outside a handler.

    Add it to a logging *handler*: a logger's filters do not see the records of its children.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        run, step = running.get(), stepping.get()
        fields = record.__dict__
        fields.setdefault("node", run and run.node.node_name)
        fields.setdefault("job_id", run and str(run.id))
        fields.setdefault("job_name", run and run.handler.job.name)
        fields.setdefault("job_attempt", run and run.claim["attempt"])
        fields.setdefault("step", step and step.name)
        return True
