"""Typed names and their options: all that a producer needs to know of a job or an event."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from bikesched._base.arguments import MAX_INT, Duration, Key, integer, name_of, optional_seconds
from bikesched._base.errors import UsageError, WrongType
from bikesched._model.limits import Rate
from bikesched._model.retry import Retry, policy_of
from bikesched._model.shared_limits import StepLimits
from bikesched._recurrence.rules import Recurrence
from bikesched._recurrence.ticks import Missed

P = TypeVar("P")
R = TypeVar("R")


class JobDefaults(TypedDict, total=False):
    """The defaults that a `TypedJob` gives all of its jobs."""

    queue: str
    priority: int
    retry: Retry
    run_timeout: Duration | None


class TimingOptions(TypedDict, total=False):
    """Which ticks of a recurrence run."""

    missed: Missed
    first_at: datetime | None
    until: datetime | None
    limit: int | None


class HandlerOptions(TimingOptions, total=False):
    """What a handler declares."""

    recurrence: Recurrence | None
    payload: object
    concurrency: int | None
    group_concurrency: int | None
    rate: Rate | None
    group_rate: Rate | None
    slots: int | None
    process: bool
    fair: bool


class NamedHandlerOptions(HandlerOptions, JobDefaults, total=False):
    """What a handler declares when it also makes the `TypedJob`."""


class OccurrenceOptions(TypedDict, total=False):
    """What can be chosen for any job, whatever decides its time."""

    priority: int | None
    queue: str | None
    attempts: int | None
    run_timeout: Duration | None
    reference: Key | None
    group: Key | None
    start_within: Duration | None
    metadata: Mapping[str, object] | None


class RecurringOptions(TimingOptions, OccurrenceOptions, total=False):
    """What can be chosen for a recurrence and its jobs."""


class ChildOptions(OccurrenceOptions, total=False):
    """What can be chosen for any one job, a child included."""

    delay: Duration | None
    at: datetime | None


class ScheduleOptions(ChildOptions, total=False):
    """What can be chosen for one scheduled job."""

    idempotency_key: Key | None
    unique_key: Key | None
    debounce: Duration | None
    debounce_limit: Duration | None


class CatchUpOption(TypedDict, total=False):
    catch_up: bool


class CallOptions(ChildOptions, CatchUpOption, total=False):
    """What `job.call` and `job.spawn` take."""


class MapOptions(CallOptions, total=False):
    parallelism: int | None
    timeout: Duration | None


class StepOptions(CatchUpOption, total=False):
    retry: Retry | None
    timeout: Duration | None
    limits: StepLimits | None


class FunctionStepOptions(StepOptions, total=False):
    """What `job.step` takes, and `job.transaction` does not."""

    process: bool


class PollOptions(CatchUpOption, total=False):
    max_every: Duration | None
    timeout: Duration | None
    wake_on: tuple[TypedEvent[Any] | str, Key] | None


@dataclass(frozen=True, slots=True)
class WithOptions(Generic[P, R]):
    """A payload with options of its own, made by `TypedJob.with_options`."""

    job: TypedJob[P, R]
    payload: P
    options: ScheduleOptions

    @property
    def name(self) -> str:
        return self.job.name


class TypedJob(Generic[P, R]):
    """A job's name, the types of its payload and result, and its defaults.

    A type that is left out is taken from the handler's annotations. For a union or another form that is no
    class, tell the type checker yourself: `FIND: TypedJob[Query, Hit | None] = TypedJob("find", Query, Hit | None)`.
    """

    @overload
    def __init__(self: TypedJob[None, None], name: str, **defaults: Unpack[JobDefaults]) -> None: ...
    @overload
    def __init__(
        self: TypedJob[P, None], name: str, payload: type[P], result: None = None, **defaults: Unpack[JobDefaults]
    ) -> None: ...
    @overload
    def __init__(
        self: TypedJob[None, R], name: str, payload: None, result: type[R], **defaults: Unpack[JobDefaults]
    ) -> None: ...
    @overload
    def __init__(self, name: str, payload: type[P], result: type[R], **defaults: Unpack[JobDefaults]) -> None: ...
    @overload
    def __init__(self, name: str, payload: object, result: object = ..., **defaults: Unpack[JobDefaults]) -> None: ...
    def __init__(self, name: str, payload: object = Any, result: object = Any, **defaults: Unpack[JobDefaults]) -> None:
        refuse_unknown(defaults, JobDefaults)
        self.name = name_of(name, "name")
        self.payload_type = payload
        self.result_type = result
        self.queue = name_of(defaults.get("queue", "default"), "queue")
        self.priority = integer(defaults.get("priority", 0), "priority", -MAX_INT)
        self.retry = policy_of(defaults.get("retry", Retry()))
        self.run_timeout = optional_seconds(defaults.get("run_timeout"), "run_timeout", positive=True)
        self._fn: Callable[..., Any] | None = None

    @property
    def fn(self) -> Callable[..., Any]:
        """The handler, as it was written."""
        if self._fn is None:
            raise UsageError(f"job {self.name!r} has no handler in this process")
        return self._fn

    def with_options(self, payload: P, **options: Unpack[ScheduleOptions]) -> WithOptions[P, R]:
        """An item for `schedule_many` or `job.map` that has options of its own, or the job for `send` to start."""
        return WithOptions(self, payload, options)

    def __repr__(self) -> str:
        return f"TypedJob({self.name!r})"


class TypedEvent(Generic[P]):
    """An event's name and the type of its payload."""

    @overload
    def __init__(self: TypedEvent[None], name: str, payload: None = None) -> None: ...
    @overload
    def __init__(self, name: str, payload: type[P]) -> None: ...
    @overload
    def __init__(self, name: str, payload: object) -> None: ...
    def __init__(self, name: str, payload: object = Any) -> None:
        self.name = name_of(name, "name")
        self.payload_type = payload

    def __repr__(self) -> str:
        return f"TypedEvent({self.name!r})"


def event_of(event: object) -> TypedEvent[Any]:
    if isinstance(event, TypedEvent):
        return event
    return TypedEvent(name_of(event, "event"))


def refuse_unknown(options: Mapping[str, object], known: Any) -> None:
    if not options.keys() <= known.__optional_keys__:
        unknown = min(options.keys() - known.__optional_keys__)
        raise WrongType(f"{unknown} is not an option here; these are: {', '.join(sorted(known.__optional_keys__))}")
