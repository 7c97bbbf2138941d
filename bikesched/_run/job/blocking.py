"""What a handler that is a plain `def` is given."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Mapping
from datetime import datetime
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, NoReturn
from uuid import UUID

from bikesched._base.arguments import Duration
from bikesched._base.errors import Suspended, UsageError
from bikesched._model.info import Occurrence
from bikesched._run.arguments import When
from bikesched._run.job import Job, P, S
from bikesched._run.outcome import permanent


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
            if name.startswith("_") or not hasattr(Job, name):
                raise AttributeError(f"the job has no attribute {name!r}")
            if callable(getattr(Job, name)):
                return _refusal(name)
            return self._attribute(name)

    def __init__(self, job: Job[P, S]) -> None:
        self._job = job
        self._loop = asyncio.get_running_loop()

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
        return getattr(self._job, name)

    def _call(self, method: str, *args: object, **options: object) -> None:
        """Call the method of `Job` on the node's loop, and wait for it."""
        job = self._job

        async def call() -> None:
            try:
                if job._run.outcome is None and isinstance(result := getattr(job, method)(*args, **options), Awaitable):
                    await result
            except Suspended:
                raise asyncio.CancelledError from None

        if asyncio._get_running_loop() is self._loop:
            raise permanent(UsageError(f"this job.{method} blocks, and must not be called on the node's event loop"))
        if job._run.outcome is None:
            try:
                asyncio.run_coroutine_threadsafe(call(), self._loop).result()
            except concurrent.futures.CancelledError:
                raise Suspended from None
        if job._run.outcome is not None:
            raise Suspended


def _refusal(method: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **options: object) -> NoReturn:
        raise permanent(
            UsageError(
                f"job.{method} needs an `async def` handler: a plain `def` has no steps or waits. "
                "Make the handler async, and pass its blocking functions to job.step"
            )
        )

    return refuse
