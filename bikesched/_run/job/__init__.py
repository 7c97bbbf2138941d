"""What a handler is given. Its methods are kept by topic, in the classes that it is made of."""

from __future__ import annotations

from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic

from bikesched._base.errors import UsageError
from bikesched._run.blocking_job import P, S
from bikesched._run.context import remote_run, running
from bikesched._run.job.children import JobChildren
from bikesched._run.job.mailboxes import JobMailboxes
from bikesched._run.job.steps import JobSteps
from bikesched._run.job.streams import JobStreams
from bikesched._run.job.waits import JobWaits
from bikesched._run.protocols import JobContext


class Job(JobSteps, JobWaits, JobChildren, JobMailboxes, JobStreams, Generic[P, S]):
    """One run of a job. Annotate it as `Job[Payload]`, or as `Job[Payload, Resources]` to type `resources` too.

    The handler runs again from the top after each wait, retry or crash. Steps that are recorded return their results
    without running, so put all I/O, randomness and reading of clocks in steps.

    Attributes:
        payload: What the job was scheduled with.
    """

    __slots__ = ("payload",)

    if not TYPE_CHECKING:
        __class_getitem__ = classmethod(GenericAlias)  # before Python 3.13, Generic insists on both parameters

    def __init__(self, run: JobContext, payload: P, prefix: str = "") -> None:
        self.payload = payload
        self._run = run
        self._prefix = prefix

    def __repr__(self) -> str:
        return f"<Job {self.name} {self.id}>"

    @property
    def resources(self) -> S:
        """What the context manager in `Bikesched(resources=)` gave."""
        return self._run.node.resources  # type: ignore[return-value]


def current_job() -> Job[Any, Any]:
    """The job that is running here: in a handler, a failure handler or a step, also in its worker thread."""
    if (run := running.get() or remote_run.get()) is None or run.job is None:
        raise UsageError("current_job() works only inside a handler or a step")
    return run.job  # type: ignore[return-value]
