"""The methods of `Job` that start other jobs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, TypeVar, Unpack, overload

from pydantic import JsonValue

from bikesched._base.arguments import flag, optional_integer
from bikesched._base.errors import InvalidArgument, JobCancelled, JobFailed
from bikesched._model.new_jobs import Payloads
from bikesched._model.typed import CallOptions, MapOptions, TypedJob
from bikesched._run.arguments import When, checked
from bikesched._run.children import ChildJob, Children, within_limit
from bikesched._run.job.basics import JobBasics
from bikesched._run.job.steps import Compensation
from bikesched._run.waits.record import optional_deadline

C = TypeVar("C")
T = TypeVar("T")


class JobChildren(JobBasics):
    __slots__ = ()

    @overload
    async def call(
        self,
        name: str,
        job: TypedJob[None, T],
        *,
        timeout: When | None = None,
        compensate: Compensation[T] = None,
        **options: Unpack[CallOptions],
    ) -> T: ...
    @overload
    async def call(
        self,
        name: str,
        job: TypedJob[C, T],
        payload: C,
        timeout: When | None = None,
        *,
        compensate: Compensation[T] = None,
        **options: Unpack[CallOptions],
    ) -> T: ...
    @overload
    async def call(
        self,
        name: str,
        job: str,
        payload: object = None,
        timeout: When | None = None,
        *,
        compensate: Compensation[Any] = None,
        **options: Unpack[CallOptions],
    ) -> JsonValue: ...
    async def call(self, name: str, job: object, payload: object = None, timeout: object = None, **options: Any) -> Any:
        """Start a child and return its result, holding no slot meanwhile.

        Raises `JobFailed` or `JobCancelled` as the child ends, or `WaitTimeout`, which cancels the child.
        If this job fails for good or is cancelled, `compensate(result)` undoes a child that has succeeded.
        """
        with checked(name):
            children = self._children(
                self._name(name, options.pop("catch_up", False), job=job, payload=payload), job, options
            )
            limit = optional_deadline(timeout)
        return (await children.start_and_collect("call", [payload], limit))[0]

    @overload
    async def spawn(
        self,
        name: str,
        job: TypedJob[None, T],
        *,
        detach: bool = False,
        compensate: Compensation[T] = None,
        **options: Unpack[CallOptions],
    ) -> ChildJob[T]: ...
    @overload
    async def spawn(
        self,
        name: str,
        job: TypedJob[C, T],
        payload: C,
        detach: bool = False,
        *,
        compensate: Compensation[T] = None,
        **options: Unpack[CallOptions],
    ) -> ChildJob[T]: ...
    @overload
    async def spawn(
        self,
        name: str,
        job: str,
        payload: object = None,
        detach: bool = False,
        *,
        compensate: Compensation[Any] = None,
        **options: Unpack[CallOptions],
    ) -> ChildJob[JsonValue]: ...
    async def spawn(self, name: str, job: object, payload: object = None, detach: bool = False, **options: Any) -> Any:
        """Start a child and go on. Unless it is detached, it is cancelled if this job fails or is cancelled.

        If it has succeeded by then, `compensate(result)` undoes it.
        """
        with checked(name):
            children = self._children(
                self._name(name, options.pop("catch_up", False), job=job, payload=payload), job, options
            )
            detach = flag(detach, "detach")
            if detach and children.compensate is not None:
                raise InvalidArgument("a detached child takes no compensate=: it may succeed after this job has ended")
        return await children.spawn(payload, detach)

    @overload
    async def map(
        self,
        name: str,
        job: TypedJob[C, T],
        payloads: Payloads[C],
        *,
        return_exceptions: Literal[False] = False,
        compensate: Compensation[T] = None,
        **options: Unpack[MapOptions],
    ) -> list[T]: ...
    @overload
    async def map(
        self,
        name: str,
        job: TypedJob[C, T],
        payloads: Payloads[C],
        *,
        return_exceptions: bool,
        compensate: Compensation[T] = None,
        **options: Unpack[MapOptions],
    ) -> list[T | JobFailed | JobCancelled]: ...
    @overload
    async def map(
        self,
        name: str,
        job: str,
        payloads: Iterable[object],
        *,
        return_exceptions: bool = False,
        compensate: Compensation[Any] = None,
        **options: Unpack[MapOptions],
    ) -> list[object]: ...
    async def map(
        self,
        name: str,
        job: object,
        payloads: object,
        parallelism: int | None = None,
        return_exceptions: bool = False,
        timeout: object = None,
        **options: Any,
    ) -> Any:
        """Start a child for each payload, up to 100,000, and return their results in that order.

        Args:
            parallelism: At most this many are under way at once.
            return_exceptions: Put each `JobFailed` or `JobCancelled` in the list. Otherwise the first one is raised,
                and cancels the other children.
            timeout: Raise `WaitTimeout`, and cancel the children that have not ended.
            compensate: If this job fails for good or is cancelled, `compensate(result)` undoes each child that has
                succeeded, the last first.
        """
        with checked(name):
            children = self._children(
                self._name(name, options.pop("catch_up", False), job=job, payloads=payloads), job, options
            )
            limit = optional_deadline(timeout)
            parallelism = optional_integer(parallelism, "parallelism")
            return_exceptions, items = flag(return_exceptions, "return_exceptions"), within_limit(payloads)
        return await children.start_and_collect("map", items, limit, parallelism, return_exceptions)

    def _children(self, step: str, job: object, options: dict[str, Any]) -> Children:
        return Children(self._run, step, job, options)
