"""One OpenTelemetry trace from the request that schedules a job through its steps, waits, retries and children."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from uuid import UUID
from weakref import WeakSet

from bikesched import Bikesched, CurrentStep, ErrorInfo, Job, MissingExtra, Observation, RunEnded, UsageError
from bikesched._app.internal import conceals

try:
    from opentelemetry import context, propagate, trace
    from opentelemetry.trace import Link, Span, SpanKind, StatusCode, TracerProvider
except ImportError:
    raise MissingExtra("bikesched.contrib.opentelemetry", "opentelemetry") from None

__all__ = ["instrument"]

_instrumented: WeakSet[Bikesched] = WeakSet()


def instrument(bikesched: Bikesched, tracer_provider: TracerProvider | None = None) -> None:
    """Make a span for each schedule, run and attempt of a step. Call it in every process that schedules or works.

    Args:
        tracer_provider: None: the global one.
    """
    if bikesched in _instrumented:
        raise UsageError("this Bikesched is instrumented for OpenTelemetry already")
    _instrumented.add(bikesched)
    tracing = _Tracing(trace.get_tracer("bikesched", tracer_provider=tracer_provider), conceals(bikesched))
    bikesched.on_schedule(tracing.scheduling)
    bikesched.middleware(tracing.around_run)
    bikesched.observe(tracing.observe)


class _Tracing:
    def __init__(self, tracer: trace.Tracer, only_types: bool) -> None:
        self._only_types = only_types
        self._tracer = tracer
        self._runs: dict[UUID, Span] = {}

    def scheduling(self, name: str) -> dict[str, str]:
        """A span of its own gives the job's runs a common parent, also where no request is being traced."""
        carrier: dict[str, str] = {}
        attributes = _messaging(name, "send")
        with self._tracer.start_as_current_span(f"schedule {name}", kind=SpanKind.PRODUCER, attributes=attributes):
            propagate.inject(carrier)
        return carrier

    async def around_run(self, job: Job[object], call_next: Callable[[], Awaitable[object]]) -> object:
        carrier = {key: value for key, value in job.metadata.items() if isinstance(value, str)}
        parent, links = propagate.extract(carrier, context.Context()), []
        if job.occurrence is not None:  # Each occurrence starts a trace, or they would all share an endless one.
            origin = trace.get_current_span(parent).get_span_context()
            parent, links = context.Context(), [Link(origin)] if origin.is_valid else []
        attributes: dict[str, str | int] = {
            **_messaging(job.name, "process"),
            "messaging.message.id": str(job.id),
            "bikesched.queue": job.queue,
            "bikesched.attempt": job.attempt,
        }
        span = self._tracer.start_span(f"run {job.name}", parent, SpanKind.CONSUMER, attributes, links)
        if (stale := self._runs.get(job.id)) is not None:
            stale.end()
        self._runs[job.id] = span
        job.wrap_steps(self._around_step)
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            return await call_next()
        finally:
            context.detach(token)

    def observe(self, record: Observation) -> None:
        """End the run's span here, because middleware cannot tell a timeout, a cancel and a shutdown apart."""
        if isinstance(record, RunEnded) and (span := self._runs.pop(record.job_id, None)) is not None:
            span.set_attribute("bikesched.outcome", record.outcome)
            if record.exception is not None:
                _mark_failed(span, record.exception, self._only_types)
            span.end()

    @contextmanager
    def _around_step(self, step: CurrentStep) -> Iterator[None]:
        with self._tracer.start_as_current_span(
            f"step {step.name}",
            attributes={"bikesched.attempt": step.attempt},
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except Exception as error:  # Suspensions and cancellations are not Exceptions, and not failures.
                _mark_failed(span, error, self._only_types)
                raise


def _messaging(name: str, operation: str) -> dict[str, str | int]:
    return {"messaging.system": "bikesched", "messaging.destination.name": name, "messaging.operation.type": operation}


def _mark_failed(span: Span, error: BaseException, only_type: bool) -> None:
    if only_type:
        span.add_event("exception", {"exception.type": type(error).__qualname__})
    else:
        _record_exception(span, error)
    span.set_attribute("error.type", type(error).__qualname__)
    span.set_status(StatusCode.ERROR, type(error).__qualname__)


def _record_exception(span: Span, error: BaseException) -> None:
    try:
        span.record_exception(error)
    except BaseException:  # that runs the exception's own code, such as its __str__
        info = ErrorInfo.of(error)
        span.add_event(
            "exception",
            {"exception.type": info.type, "exception.message": info.message, "exception.stacktrace": info.traceback},
        )
