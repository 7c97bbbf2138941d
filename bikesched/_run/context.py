"""Which job and step the calling code belongs to."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar
from uuid import UUID, uuid5

from bikesched._base.errors import InvalidArgument, UsageError
from bikesched._model.shared_limits import Limit, cost_of, limit_of
from bikesched._model.streams import Stream, stream_of
from bikesched._run.arguments import checked
from bikesched._run.job_calls import call_job
from bikesched._run.output import HANDLER_STEP, Output, OutputOwner, item_text
from bikesched._run.permit import Permit, charge
from bikesched._store.dispatch import ClaimedJob

T = TypeVar("T")


class RunIdentity(OutputOwner, Protocol):
    """Which run of which job this is, and on which node."""

    claim: ClaimedJob
    job: object  # the `Job` that its handler was given
    handler_step: CurrentStep | None

    @property
    def has_no_steps(self) -> bool: ...


class RunSummary(NamedTuple):
    """What code can know of its run wherever it runs, also in a worker process, which has no `Run`."""

    id: UUID
    name: str
    attempt: int
    node_name: str
    conceals: bool  # whether errors' texts must stay out of the log
    reported: bool
    job: object

    @classmethod
    def of(cls, run: RunIdentity) -> RunSummary:
        node, name = run.node, run.handler.job.name
        conceals = node.builder.codecs.texts.conceals
        return cls(run.id, name, run.claim["attempt"], node.node_name, conceals, run.reported, run.job)


class CurrentStep:
    """The step whose function is running.

    Attributes:
        name: The step's name.
        attempt: Counts from 1.
    """

    __slots__ = ("_ended", "_generation", "_job_id", "_permit", "_postponed", "_run", "attempt", "name")

    def __init__(self, job_id: UUID, name: str, attempt: int, generation: int) -> None:
        self.name = name
        self.attempt = attempt
        self._job_id = job_id
        self._generation = generation
        self._postponed = self._ended = False
        self._permit: Permit | None = None
        self._run: RunIdentity | None = None  # set by `current_step`, so that any thread can emit

    @property
    def key(self) -> str:
        """An idempotency key for other systems. It survives retries and crashes, until the step is undone."""
        run = self._run or running.get()
        return step_key(self._job_id, None if run is None else run.claim["restarts"], self._generation, self.name)

    def emit(self, stream: Stream[T], value: T) -> None:
        """Add an item to the job's stream. Any thread may call this, and it waits for no commit.

        The item is stored no later than the step's record, and retracted unless this attempt succeeds.

        Raises:
            SerializationError: The value does not fit the stream's type, or is larger than `max_payload`.
            StreamFull: This attempt has emitted too much, or faster than it can be stored.
        """
        if type(stream) is not Stream:
            with checked(None):
                stream = stream_of(stream)
        self._emit_text(stream, item_text(self._own_run().node, stream, value))

    def progress(self, done: float, total: float | None, message: str | None = None) -> None:
        """The blocking form of `job.progress`, for a function that runs in a thread or a process."""
        call_job(self._own_run(), "progress", done, total, message)

    def spend(self, limit: Limit, cost: float) -> None:
        """Say what this attempt has really cost a limit's rate. Any thread may call this, and it waits for no commit.

        The calls add up, and their sum replaces the cost in `limits=`. It may overdraw the rate, so that others wait.
        """
        with checked(None):
            cost = cost_of(cost, limit_of(limit, "spend's limit"))
            if limit._declaration.rate_count is None:
                raise InvalidArgument(f"{limit} has no rate to spend from")
        if self._permit is not None:
            self._permit.spend(limit, cost)
        elif cost:
            charge(self._own_run(), limit, cost)

    def _emit_text(self, stream: Stream[Any], text: str) -> None:
        Output.of(self._own_run()).add(self, stream, text)

    def _own_run(self) -> RunIdentity:
        if (run := self._run or running.get()) is None:
            raise UsageError("this works only on the object that current_step() gives")
        return run


class _HandlerStep(CurrentStep):
    """Stands for an async handler that has called no step."""

    __slots__ = ()

    @property
    def key(self) -> str:
        """Steps that the handler goes on to call would otherwise share one key."""
        raise UsageError("current_step().key works only inside a function that job.step is running")


StepWrapper = Callable[[CurrentStep], AbstractContextManager[object]]

running: ContextVar[RunIdentity | None] = ContextVar("bikesched.run", default=None)
stepping: ContextVar[CurrentStep | None] = ContextVar("bikesched.step", default=None)
remote_run: ContextVar[RunSummary | None] = ContextVar("bikesched.remote_run", default=None)  # in a worker process


def run_summary() -> RunSummary | None:
    return remote_run.get() if (run := running.get()) is None else RunSummary.of(run)


def step_key(job_id: UUID, restarts: int | None, generation: int, name: str) -> str:
    return str(uuid5(job_id, f"{restarts}/{generation}:{name}" if restarts else f"{generation}:{name}"))


def current_step() -> CurrentStep:
    """The step that is running here. It works in a step's worker thread too, and in a handler that has no steps."""
    run = running.get()
    if (step := stepping.get()) is None:
        if run is None or not run.has_no_steps:
            raise UsageError(
                "current_step() works only inside a function that job.step is running, or in a handler with no steps. "
                "Between steps, emit with job.emit"
            )
        step = run.handler_step = run.handler_step or _HandlerStep(run.id, HANDLER_STEP, run.claim["attempt"], 0)
    step._run = step._run or run
    return step


class LogFilter(logging.Filter):
    """Gives each record `node`, `job_id`, `job_name`, `job_attempt` and `step`; they are None outside a handler.

    Add it to a logging *handler*: a logger's filters do not see the records of its children.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        run, step = run_summary(), stepping.get()
        fields = record.__dict__
        fields.setdefault("node", run and run.node_name)
        fields.setdefault("job_id", run and str(run.id))
        fields.setdefault("job_name", run and run.name)
        fields.setdefault("job_attempt", run and run.attempt)
        fields.setdefault("step", step and step.name)
        return True
