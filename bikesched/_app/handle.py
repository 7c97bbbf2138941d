"""A handle on one job, usable from any process."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from typing import Generic, TypeVar
from uuid import UUID

from bikesched._app import retrying, streams
from bikesched._base.arguments import Duration, flag, optional_seconds, reason_of
from bikesched._base.errors import JobNotFound, UsageError
from bikesched._model.info import JobInfo
from bikesched._model.retry_plan import Later, RetryPlan, retry_options
from bikesched._model.streams import Item, Retracted, Stream, stream_of
from bikesched._node.node import Node
from bikesched._run.children import unsuccessful
from bikesched._run.context import running
from bikesched._run.handle_waits import refuse_endless_wait, wait_for_job
from bikesched._run.outcome import permanent

R = TypeVar("R", covariant=True)
T = TypeVar("T")

WATCH_INTERVAL = 0.1


class JobHandle(Generic[R]):
    """What `schedule` and `bikesched.job` return.

    Attributes:
        created: False if the `idempotency_key` or `unique_key` already had a job. This is then that job's handle.
    """

    __slots__ = ("_id", "_node", "_result_type", "created")

    def __init__(self, node: Callable[[], Node], job_id: UUID | str, result_type: object, created: bool) -> None:
        self.created = created
        self._node = node
        self._id = job_id
        self._result_type = result_type

    def __repr__(self) -> str:
        return f"<JobHandle {self.id}>"

    @property
    def id(self) -> UUID:
        """The job's id, a UUIDv7."""
        if type(job_id := self._id) is not UUID:
            job_id = self._id = UUID(str(job_id))
        return job_id

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job to end, and return its result.

        Raises:
            JobFailed: It failed for good, or could not be undone.
            JobCancelled: It was cancelled.
            JobNotFound: There is no such job.
            TimeoutError: It has not ended in time. It goes on regardless.
        """
        seconds, node = optional_seconds(timeout, "timeout"), self._node()
        if (run := running.get()) is not None and not run.reported and run.node is node.context:
            raise permanent(
                UsageError(
                    "handle.result() inside a handler would hold a slot while it waits. "
                    "Use job.call(), job.map(), or job.spawn() and the child's result()"
                )
            )
        refuse_endless_wait(self.id, "handle.result()", "Call it from outside the job")
        node.listen()
        row = await wait_for_job(node.store, self.id, node.results.wait(self.id, seconds))
        if row["state"] != "succeeded":
            error, texts = json.loads(row["error"] or "null"), node.context.builder.codecs.texts
            raise unsuccessful(texts, self.id, row["state"], error, row["cancel_reason"])
        result: R = node.context.builder.codecs.of(self._result_type).load(row["result"], "the job's result")
        return result

    async def info(self) -> JobInfo:
        """The job as it is now, with its steps. Raises `JobNotFound`."""
        if (info := await self._node().store.info(self.id)) is None:
            raise JobNotFound(self.id)
        return info

    async def watch(self) -> AsyncIterator[JobInfo]:
        """Yield the job as it is now, and again when it has changed, until it has ended.

        Changes that come within a tenth of a second of each other may be seen as one.

        Raises:
            UsageError: The calling code is part of this job, or could keep it from ending.
        """
        refuse_endless_wait(self.id, "handle.watch()", "Use handle.info()")
        yield (info := await self.info())
        while not info.state.ended:
            yield (info := await wait_for_job(self._node().store, self.id, self._changed_from(info)))

    async def _changed_from(self, last: JobInfo) -> JobInfo:
        while True:
            node = self._node()
            node.listen()
            with suppress(TimeoutError):
                await node.results.wait(self.id, WATCH_INTERVAL)
            if (info := await self.info()) != last:
                return info

    def stream(self, stream: Stream[T], *, after: str | None = None) -> AsyncGenerator[Item[T] | Retracted]:
        """Yield the stream's items as they come, until the job has ended, however it ends.

        Args:
            after: The last `cursor` that this reader got. None, or another job's cursor, reads from the start.

        Raises:
            InvalidArgument: `after` is not a cursor of this stream.
            CursorExpired: A restart has deleted items or retractions that this reader has yet to get.
            UsageError: The calling code is part of this job, or could keep it from ending.
            JobNotFound: There is no such job.
            SerializationError: A stored item does not fit the stream's type. The message has its cursor.
        """
        return streams.follow(self._node(), self.id, stream_of(stream), after)

    async def latest(self, stream: Stream[T]) -> T | None:
        """The stream's last item, or None if it has none. Raises `JobNotFound`."""
        value: T | None = await streams.latest(self._node(), self.id, stream_of(stream))
        return value

    async def cancel(self, reason: str | None = None, compensate: bool = True) -> bool:
        """Cancel the job, wherever it runs. Returns False if it had already ended; after True it never succeeds.

        Its children are cancelled, and its completed steps are undone unless `compensate` is False.
        """
        if await self._node().store.cancel(self.id, reason_of(reason), flag(compensate, "compensate")):
            return True
        await self.info()  # Raises JobNotFound.
        return False

    async def retry(self, *, later: Later | None = None, new_keys: bool = False, from_step: str | None = None) -> bool:
        """Let a failed or cancelled job go on, with fresh attempts. What ended it and what was undone runs again.

        After `compensation_failed` it retries the compensations. Returns False if the job is in any other state, or is
        an occurrence whose recurrence has another that is live. With `from_step`, those raise instead.

        Args:
            later: What to do with work after an undone step or after the reopened failure: `"keep"` or `"redo"` it.
            new_keys: Every step that runs again gets a new `current_step().key`, and so may repeat its effect.
            from_step: Undo this step and all after it, and run them again under new keys, also if the job succeeded.

        Raises:
            RetryRefused: It would be unsafe or impossible. Nothing was changed.
        """
        return await retrying.retry(self._node(), self.id, retry_options(later, new_keys, from_step))

    async def preview_retry(
        self, *, later: Later | None = None, new_keys: bool = False, from_step: str | None = None
    ) -> RetryPlan:
        """Which steps `retry` would run again, under which keys and why, or why it would refuse."""
        return await retrying.preview(self._node(), self.id, retry_options(later, new_keys, from_step))

    async def resolve(
        self, step: str, result: object = retrying.NO_RESULT, *, no_effect: bool = False, later: Later | None = None
    ) -> None:
        """Settle a failed step or an unknown outcome with its `result`, or as having had `no_effect`.

        The job, or its undoing, then goes on as after `retry(later=later)`.

        Raises:
            SerializationError: The result does not fit the step's type.
            RetryRefused: There is no such step to settle, or the job could not go on. Nothing was changed.
        """
        await retrying.resolve(self._node(), self.id, step, result, no_effect, later)
