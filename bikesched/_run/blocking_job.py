"""What a handler that is a plain `def` is given."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar
from uuid import UUID

from bikesched._base.arguments import Duration
from bikesched._base.errors import Suspended, UsageError
from bikesched._model.info import Occurrence
from bikesched._run.arguments import When
from bikesched._run.job_calls import call_job
from bikesched._run.outcome import permanent

if TYPE_CHECKING:
    import typing_extensions

    P = typing_extensions.TypeVar("P", covariant=True, default=object)
    S = typing_extensions.TypeVar("S", covariant=True, default=object)
else:
    P, S = TypeVar("P"), TypeVar("S")


class BlockingJob(Generic[P, S]):
    """The job, in a handler that is a plain `def`. It has the attributes of `Job`, but no steps or waits.

    A thread cannot be stopped from outside. So once the job is cancelled, timed out or handed back, each method here
    raises `Suspended`, which ends the handler.
    """

    if TYPE_CHECKING:
        id: UUID
        name: str
        queue: str
        attempt: int
        max_attempts: int
        reference: str | None
        group: str | None
        created_at: datetime
        metadata: Mapping[str, object]
        occurrence: Occurrence | None

        @property
        def payload(self) -> P: ...
        @property
        def resources(self) -> S: ...

    else:
        __class_getitem__ = classmethod(GenericAlias)  # before Python 3.13, Generic insists on both parameters

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(f"the job has no attribute {name!r}")
            return self._attribute(name)

    def __init__(self, job: Any) -> None:
        """`job` is a `Job`. Importing that class here would make a circle."""
        self._job = job

    def __repr__(self) -> str:
        return f"<BlockingJob {self.name} {self.id}>"

    def progress(self, done: float, total: float | None, message: str | None = None) -> None:
        """Report progress, for `JobInfo.progress` and `handle.watch()`."""
        self._call("progress", done, total, message)

    def extend_timeout(self, duration: Duration) -> None:
        """Add to this run's `run_timeout`, if it has one."""
        self._call("extend_timeout", duration)

    def postpone(self, duration: When | None = None, *, until: datetime | None = None) -> NoReturn:
        """Run again after a duration or at a moment, using no attempt."""
        self._call("postpone", duration, until=until)
        raise Suspended

    def cancel(self, reason: str | None = None) -> NoReturn:
        """End the job as `cancelled`."""
        self._call("cancel", reason)
        raise Suspended

    def _attribute(self, name: str) -> Any:
        return attribute_of(self._job, name)

    def _call(self, method: str, *args: object, **options: object) -> None:
        call_job(self._job._run, method, *args, **options)
        if self._job._run.outcome is not None:
            raise Suspended


def attribute_of(job: object, name: str) -> Any:
    """An attribute of a `Job`. In the place of each method is one that refuses."""
    return partial(_refuse, name) if callable(getattr(type(job), name, None)) else getattr(job, name)


def _refuse(method: str, /, *args: object, **options: object) -> NoReturn:
    raise permanent(
        UsageError(
            f"job.{method} needs an `async def` handler: a plain `def` has no steps or waits. "
            "Make the handler async, and pass its blocking functions to job.step"
        )
    )
