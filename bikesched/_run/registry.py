"""Which function handles which name."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import fields
from typing import Any, Never, Protocol, TypeVar, Unpack, get_args, get_origin, overload

from bikesched._base.arguments import flag, name_of, wrong_type
from bikesched._base.errors import BikeschedError, ErrorInfo, InvalidArgument, WrongType
from bikesched._codec.annotations import first_parameter_annotation, read_signature, result_annotation
from bikesched._codec.serialization import Codecs
from bikesched._model.limits import Limits
from bikesched._model.recurring import Timing
from bikesched._model.settings import MAX_PAYLOAD_CEILING
from bikesched._model.typed import (
    HandlerOptions,
    JobDefaults,
    NamedHandlerOptions,
    TimingOptions,
    TypedJob,
    refuse_unknown,
)
from bikesched._run.blocking_job import BlockingJob
from bikesched._run.execution import handler_mode
from bikesched._run.handler import FailureHandler, Handler
from bikesched._run.job import Job
from bikesched._run.process_checks import check_process_handler

P = TypeVar("P")
R = TypeVar("R")
F = TypeVar(
    "F", bound="Callable[[Job[Any, Any], ErrorInfo], object] | Callable[[BlockingJob[Any, Any], ErrorInfo], object]"
)


class _Declares(Protocol):
    @overload
    def __call__(self, fn: Callable[[Job[P, Never]], Awaitable[R]], /) -> TypedJob[P, R]: ...
    @overload
    def __call__(self, fn: Callable[[BlockingJob[P, Never]], R], /) -> TypedJob[P, R]: ...
    @overload
    def __call__(self, fn: Callable[[Job[P, Never]], R], /) -> TypedJob[P, R]: ...


class Handlers:
    """Handlers that are declared apart from the `Bikesched` that will run them, which takes them with `include`."""

    def __init__(self) -> None:
        self._handlers: dict[str, Handler] = {}
        self._failure_handlers: dict[str | None, FailureHandler] = {}
        self._included_by: list[Handlers] = []

    @overload
    def handler(
        self, job: TypedJob[P, R], /, **options: Unpack[HandlerOptions]
    ) -> Callable[
        [Callable[[Job[P, Never]], Awaitable[R] | R] | Callable[[BlockingJob[P, Never]], R]], TypedJob[P, R]
    ]: ...
    @overload
    def handler(self, job: str, /, **options: Unpack[NamedHandlerOptions]) -> _Declares: ...
    def handler(self, job: TypedJob[Any, Any] | str, /, **options: Any) -> Callable[[Any], TypedJob[Any, Any]]:
        """Decorate `async def handler(job: Job[Payload]) -> Result`. The decorator returns the `TypedJob`.

        A plain `def handler(job: BlockingJob[Payload])` runs in a thread, and has no steps or waits. With
        `process=True` it runs in a worker process.

        Given a name, it makes the `TypedJob` from the annotations and from `queue`, `priority`, `retry` and
        `run_timeout`. The limits are `concurrency`, `group_concurrency`, `rate`, `group_rate` and `slots`.
        With `fair=True`, its groups take turns.

        With `recurrence`, the job recurs while a node has this handler, under the job's name as id. `payload`,
        `missed`, `first_at`, `until` and `limit` then mean what they do in `Recurring.set`.
        """
        if not isinstance(job, TypedJob | str):
            raise wrong_type("job", 'a TypedJob or a name, as in @bikesched.handler("send-mail")', job)
        refuse_unknown(options, NamedHandlerOptions if isinstance(job, str) else HandlerOptions)
        limits = Limits(**{field.name: options.get(field.name, field.default) for field in fields(Limits)})
        timing = _timing(options)
        defaults = {name: options[name] for name in JobDefaults.__optional_keys__ & options.keys()}
        typed = TypedJob(job, Any, **defaults) if isinstance(job, str) else job

        def declare(fn: Any) -> TypedJob[Any, Any]:
            check_function(fn, f"the handler of {typed.name!r}", "job")
            mode = handler_mode(fn)
            if flag(options.get("process", False), "process"):
                check_process_handler(fn, typed.name)
                mode = "process"
            payload_type = _payload_annotation(fn) if typed.payload_type is Any else typed.payload_type
            result_type = result_annotation(fn) if typed.result_type is Any else typed.result_type
            if timing is not None and "payload" not in options:
                _check_needs_no_payload(typed.name, payload_type)
            self._add(Handler(typed, fn, payload_type, result_type, limits, timing, options.get("payload"), mode))
            if isinstance(job, str):
                typed.payload_type, typed.result_type = payload_type, result_type
            typed._fn = fn
            return typed

        return declare

    @overload
    def on_failure(self, job: TypedJob[Any, Any] | str | None = None, /) -> Callable[[F], F]: ...
    @overload
    def on_failure(self, fn: F, /) -> F: ...
    def on_failure(self, job: Any = None, /) -> Any:
        """Decorate `async def handler(job, error: ErrorInfo)`, which runs durably after a job has failed for good.

        Without an argument, it serves every job that has none of its own. A plain `def` runs in a thread.
        """
        if callable(job):
            return self.on_failure()(job)
        name = job.name if isinstance(job, TypedJob) else None if job is None else name_of(job, "job")

        def declare(fn: F) -> F:
            check_function(fn, "a failure handler", "job", "error")
            self._add_failure_handler(name, fn)
            return fn

        return declare

    def include(self, handlers: Handlers) -> None:
        """Take all that `handlers` has, and all that is declared on it later."""
        if not isinstance(handlers, Handlers) or handlers is self:
            raise wrong_type("handlers", "another Handlers()", handlers)
        for handler in handlers._handlers.values():
            self._add(handler)
        for name, fn in handlers._failure_handlers.items():
            self._add_failure_handler(name, fn)
        handlers._included_by.append(self)

    def _add(self, handler: Handler) -> None:
        if (known := self._handlers.get(handler.job.name)) is handler:
            return
        if known is not None:
            raise InvalidArgument(f"job {handler.job.name!r} already has a handler: {known.fn!r}")
        self._handlers[handler.job.name] = handler
        for including in self._included_by:
            including._add(handler)
        self._handlers_changed()

    def _add_failure_handler(self, name: str | None, fn: FailureHandler) -> None:
        if (known := self._failure_handlers.get(name)) is fn:
            return
        if known is not None:
            raise InvalidArgument(f"there already is a failure handler for {repr(name) if name else 'every job'}")
        self._failure_handlers[name] = fn
        for including in self._included_by:
            including._add_failure_handler(name, fn)

    def _handlers_changed(self) -> None:
        """Overridden to tell a running node about the new handler."""


def check_function(fn: Any, what: str, *parameters: str) -> None:
    shape = f"f({', '.join(parameters)})"
    if isinstance(fn, type):
        raise WrongType(f"{what} must be an instance of {fn.__name__}, with a __call__, and not the class")
    if not callable(fn):
        raise wrong_type(what, "a function", fn)
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise WrongType(f"{what} must not be a generator, since calling one runs none of its code")
    try:
        read_signature(fn, follow_wrapped=False).bind(*parameters)
    except TypeError as error:
        raise WrongType(f"{what} must be callable as `{shape}`: {error}") from None


def _timing(options: dict[str, Any]) -> Timing | None:
    if (recurrence := options.get("recurrence")) is None:
        if stray := options.keys() & {"payload", *TimingOptions.__optional_keys__}:
            raise InvalidArgument(f"{min(stray)} has a meaning only together with recurrence")
        return None
    return Timing.take(recurrence, options)


def _check_needs_no_payload(name: str, payload_type: object) -> None:
    try:
        Codecs(None, MAX_PAYLOAD_CEILING).of(payload_type).dump(None, "payload")
    except BikeschedError:
        raise InvalidArgument(
            f"the handler of {name!r} takes a payload, so its recurrence needs one: pass payload=, "
            "or set a recurrence for each payload with bikesched.recurring(id).set"
        ) from None


def _payload_annotation(fn: Any) -> object:
    annotation = first_parameter_annotation(fn)
    if annotation not in (Any, object) and (get_origin(annotation) or annotation) not in (Job, BlockingJob):
        raise WrongType(f"a handler is given a Job, so annotate it as Job[Payload] and not as {annotation}")
    payload = next(iter(get_args(annotation)), Any)
    return Any if payload is object else payload
