"""The blocking handles on a job, a queue and a recurrence."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar, Unpack, overload
from uuid import UUID

from bikesched._app.blocking.wrapper import BlockingWrapper, Joining, blocking
from bikesched._app.client import Client
from bikesched._app.handle import JobHandle
from bikesched._app.queue import Queue
from bikesched._app.recurring import Recurring
from bikesched._base.arguments import Duration
from bikesched._base.errors import JobNotFound, UsageError
from bikesched._model.info import JobInfo
from bikesched._model.streams import Item, Retracted, Stream
from bikesched._model.typed import RecurringOptions, TypedJob
from bikesched._recurrence.rules import Recurrence

P = TypeVar("P")
T = TypeVar("T")
Result = TypeVar("Result", covariant=True)


class BlockingRecurringOptions(RecurringOptions, Joining): ...


class BlockingHandle(BlockingWrapper[JobHandle[Result]]):
    """A `JobHandle` whose methods block."""

    def __init__(self, client: Client, handle: JobHandle[Result]) -> None:
        super().__init__(client, lambda started: JobHandle(started._node, handle.id, handle._result_type, False))
        self.created = handle.created
        self._handle = handle

    def __repr__(self) -> str:
        return f"<BlockingHandle {self.id}>"

    @property
    def id(self) -> UUID:
        """The job's id, a UUIDv7."""
        return self._handle.id

    def result(self, timeout: Duration | None = None) -> Result:
        """Wait for the job to end, and return its result. It raises what `JobHandle.result` does."""
        try:
            result: Result = self._call(JobHandle.result, timeout)
        except JobNotFound:
            if self._open_transaction() is None or not self.created:
                raise
            raise UsageError(
                f"job {self.id} is not committed, so it cannot start. Wait for its result after the atomic() block"
            ) from None
        return result

    def watch(self) -> Iterator[JobInfo]:
        """Yield the job as it is now, and again when it has changed, until it has ended."""
        return self._iterate(JobHandle.watch)

    def stream(self, stream: Stream[T], *, after: str | None = None) -> Iterator[Item[T] | Retracted]:
        """Yield the stream's items as they come, until the job has ended. It raises what `JobHandle.stream` does."""
        return self._iterate(lambda handle: handle.stream(stream, after=after))

    def latest(self, stream: Stream[T]) -> T | None:
        """The stream's last item, or None if it has none."""
        value: T | None = self._call(JobHandle.latest, stream)
        return value

    info = blocking(JobHandle[object].info)
    cancel = blocking(JobHandle[object].cancel)
    retry = blocking(JobHandle[object].retry)
    preview_retry = blocking(JobHandle[object].preview_retry)
    resolve = blocking(JobHandle[object].resolve)


class BlockingQueue(BlockingWrapper[Queue]):
    """A `Queue` whose methods block."""

    pause = blocking(Queue.pause)
    resume = blocking(Queue.resume)


class BlockingRecurring(BlockingWrapper[Recurring]):
    """A `Recurring` whose methods block."""

    @overload
    def set(
        self, job: TypedJob[None, Any], recurrence: Recurrence, **options: Unpack[BlockingRecurringOptions]
    ) -> None: ...
    @overload
    def set(
        self, job: TypedJob[P, Any], recurrence: Recurrence, payload: P, **options: Unpack[BlockingRecurringOptions]
    ) -> None: ...
    @overload
    def set(
        self, job: str, recurrence: Recurrence, payload: object = None, **options: Unpack[BlockingRecurringOptions]
    ) -> None: ...
    def set(self, job: object, recurrence: Recurrence, payload: object = None, **options: Any) -> None:
        """As `Recurring.set`."""
        self._call(Recurring.set, job, recurrence, payload, **options)

    info = blocking(Recurring.info)
    pause = blocking(Recurring.pause)
    resume = blocking(Recurring.resume)
    run_now = blocking(Recurring.run_now)
    delete = blocking(Recurring.delete)
