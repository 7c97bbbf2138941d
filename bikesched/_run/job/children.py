"""The methods of `Job` that start other jobs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, TypeVar, Unpack, overload

from pydantic import JsonValue

from bikesched._base.arguments import flag, optional_integer
from bikesched._base.errors import JobCancelled, JobFailed
from bikesched._model.new_jobs import Payloads
from bikesched._model.typed import ChildOptions, MapOptions, TypedJob
from bikesched._run.arguments import When, checked
from bikesched._run.children import ChildJob, Children, within_limit
from bikesched._run.job.basics import JobBasics
from bikesched._run.waits.record import optional_deadline

C = TypeVar("C")
T = TypeVar("T")


class JobChildren(JobBasics):
    __slots__ = ()

    @overload
    async def call(
        self, name: str, job: TypedJob[None, T], *, timeout: When | None = None, **options: Unpack[ChildOptions]
    ) -> T: ...
    @overload
    async def call(
        self, name: str, job: TypedJob[C, T], payload: C, timeout: When | None = None, **options: Unpack[ChildOptions]
    ) -> T: ...
    @overload
    async def call(
        self, name: str, job: str, payload: object = None, timeout: When | None = None, **options: Unpack[ChildOptions]
    ) -> JsonValue: ...
    async def call(self, name: str, job: object, payload: object = None, timeout: object = None, **options: Any) -> Any:
        """Start a child and return its result, holding no slot meanwhile.

        Raises `JobFailed` or `JobCancelled` as the child ends, or `WaitTimeout`, which cancels the child.
        """
        with checked(name):
            children = Children(self._run, self._name(name, job=job, payload=payload), job, options)
            limit = optional_deadline(timeout)
        return (await children.start_and_collect("call", [payload], limit))[0]

    @overload
    async def spawn(
        self, name: str, job: TypedJob[None, T], *, detach: bool = False, **options: Unpack[ChildOptions]
    ) -> ChildJob[T]: ...
    @overload
    async def spawn(
        self, name: str, job: TypedJob[C, T], payload: C, detach: bool = False, **options: Unpack[ChildOptions]
    ) -> ChildJob[T]: ...
    @overload
    async def spawn(
        self, name: str, job: str, payload: object = None, detach: bool = False, **options: Unpack[ChildOptions]
    ) -> ChildJob[JsonValue]: ...
    async def spawn(self, name: str, job: object, payload: object = None, detach: bool = False, **options: Any) -> Any:
        """Start a child and go on. Unless it is detached, it is cancelled if this job fails or is cancelled."""
        with checked(name):
            children = Children(self._run, self._name(name, job=job, payload=payload), job, options)
            detach = flag(detach, "detach")
        return await children.spawn(payload, detach)

    @overload
    async def map(
        self,
        name: str,
        job: TypedJob[C, T],
        payloads: Payloads[C],
        *,
        return_exceptions: Literal[False] = False,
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
        """
        with checked(name):
            children = Children(self._run, self._name(name, job=job, payloads=payloads), job, options)
            limit = optional_deadline(timeout)
            parallelism = optional_integer(parallelism, "parallelism")
            return_exceptions, items = flag(return_exceptions, "return_exceptions"), within_limit(payloads)
        return await children.start_and_collect("map", items, limit, parallelism, return_exceptions)
