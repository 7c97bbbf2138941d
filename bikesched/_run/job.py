"""What a handler is given."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, TypeVar, TypeVarTuple, Unpack, overload
from uuid import UUID

from pydantic import JsonValue, TypeAdapter

from bikesched._model import arguments as check
from bikesched._model.annotations import result_annotation
from bikesched._model.arguments import Duration, Key
from bikesched._model.errors import ErrorInfo, JobCancelled, JobFailed, Suspended, UsageError, WrongType
from bikesched._model.info import Occurrence, StepKind
from bikesched._model.retry import policy_of
from bikesched._model.typed import (
    ChildOptions,
    MapOptions,
    PollOptions,
    StepOptions,
    TypedEvent,
    TypedJob,
    WithOptions,
    event_of,
)  # fmt: skip
from bikesched._run.arguments import checked, function
from bikesched._run.children import Brood, ChildJob, within_limit
from bikesched._run.context import stepping
from bikesched._run.events import event_choices, publish_once, take_event
from bikesched._run.journal import step_name
from bikesched._run.outcome import Outcome, permanent
from bikesched._run.poll import PollPlan
from bikesched._run.steps import Plan
from bikesched._run.transaction import TransactionPlan
from bikesched._run.waits import deadline, mark, optional_deadline, wait

if TYPE_CHECKING:
    import typing_extensions

    from bikesched._run.run import Run

    P = typing_extensions.TypeVar("P", covariant=True, default=object)
    S = typing_extensions.TypeVar("S", covariant=True, default=object)
else:
    P, S = TypeVar("P"), TypeVar("S")

T = TypeVar("T")
C = TypeVar("C")
Ts = TypeVarTuple("Ts")
PlanT = TypeVar("PlanT", bound=Plan)

Fallback = Callable[[ErrorInfo], T | Awaitable[T]] | None


class Job(Generic[P, S]):
    """One run of a job. Annotate it as `Job[Payload]`, or as `Job[Payload, Resources]` to type `resources` too.

    The handler runs again from the top after each wait, retry or crash. Steps that are recorded return their results
    without running, so put all I/O, randomness and reading of clocks in steps.

    Attributes:
        payload: What the job was scheduled with.
    """

    __slots__ = ("_prefix", "_run", "payload")

    if not TYPE_CHECKING:
        __class_getitem__ = classmethod(GenericAlias)  # before Python 3.13, Generic insists on both parameters

    def __init__(self, run: Run, payload: P, prefix: str = "") -> None:
        self.payload = payload
        self._run = run
        self._prefix = prefix

    def __repr__(self) -> str:
        return f"<Job {self.name} {self.id}>"

    @property
    def id(self) -> UUID:
        return UUID(int=self._run.id.int)

    @property
    def name(self) -> str:
        return self._run.handler.job.name

    @property
    def queue(self) -> str:
        return self._run.queue

    @property
    def attempt(self) -> int:
        """Counts from 1. Waits, step retries, crashes and restarts use none."""
        return int(self._run.claim["attempt"])

    @property
    def max_attempts(self) -> int:
        return self._run.max_attempts

    @property
    def reference(self) -> str | None:
        return self._run.claim["reference"]  # type: ignore[no-any-return]

    @property
    def group(self) -> str | None:
        return self._run.claim["group_key"]  # type: ignore[no-any-return]

    @property
    def created_at(self) -> datetime:
        return datetime.fromtimestamp(self._run.claim["created_at"], UTC)

    @property
    def metadata(self) -> Mapping[str, object]:
        """What `metadata=` and the `on_schedule` hooks gave when the job was scheduled."""
        return json.loads(self._run.claim["metadata"] or "{}")  # type: ignore[no-any-return]

    @property
    def occurrence(self) -> Occurrence | None:
        """Which tick this is, if a recurrence made the job."""
        text = self._run.claim["occurrence"]
        return None if text is None else _occurrence_adapter().validate_json(text)

    @property
    def resources(self) -> S:
        """What the context manager in `Bikesched(resources=)` gave."""
        return self._run.host.resources  # type: ignore[return-value]

    async def postpone(self, until: Duration | datetime, /) -> NoReturn:
        """Run again later, using no attempt. Inside a step, that step runs again too."""
        with checked(None):
            until = check.seconds_or_moment(until, "postpone's duration")
        outcome = Outcome("postponed", at=until) if isinstance(until, datetime) else Outcome("postponed", delay=until)
        branches = self._run.branches
        if (step := stepping.get()) is not None:
            step._postponed = True
            branches.leaving = branches.leaving or outcome
            raise Suspended
        await branches.leave(outcome)

    async def cancel(self, reason: str | None = None) -> NoReturn:
        """End the job as `cancelled`, after compensating its steps."""
        with checked(None):
            reason = check.reason_of(reason)
        if self._run.unwinding:
            raise permanent(UsageError("a job that is being undone cannot be cancelled"))
        self._run.cancel(reason)
        while True:
            await self._run.branches.park(None)

    def extend_timeout(self, duration: Duration) -> None:
        """Add to this run's `run_timeout`, if it has one."""
        with checked(None):
            self._run.extend_timeout(check.seconds(duration, "duration"))

    async def progress(self, done: float, total: float | None, message: str | None = None) -> None:
        """Report progress, for `JobInfo.progress` and `handle.watch()`. It may be called inside a step."""
        with checked(None):
            report = {"done": check.number(done, "done"), "message": check.reason_of(message, "message")}
            report["total"] = None if total is None else check.number(total, "total")
        run = self._run
        if run.outcome is None:
            await run.host.steps.progress.submit((run.id, run.claim["run"], json.dumps(report)))

    @overload
    async def step(
        self, name: str, fn: Callable[[*Ts], object], /, *args: *Ts, returns: type[T],
        compensate: Callable[[T], object] | None = None, fallback: Fallback[T] = None, **options: Unpack[StepOptions],
    ) -> T: ...  # fmt: skip
    @overload
    async def step(
        self, name: str, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, returns: object = None,
        compensate: Callable[[T], object] | None = None, fallback: Fallback[T] = None, **options: Unpack[StepOptions],
    ) -> T: ...  # fmt: skip
    @overload
    async def step(
        self, name: str, fn: Callable[[*Ts], T], /, *args: *Ts, returns: object = None,
        compensate: Callable[[T], object] | None = None, fallback: Fallback[T] = None, **options: Unpack[StepOptions],
    ) -> T: ...  # fmt: skip
    async def step(self, name: str, fn: Any, /, *args: Any, **options: Any) -> Any:
        """Run `fn(*args)` and commit its result; on a replay, return that result.

        A coroutine function is awaited, and any other callable runs in a worker thread.

        Args:
            returns: The result's type, if `fn` has no annotation that says it.
            retry: The policy for this step. The default is the job's.
            timeout: The limit for one attempt.
            compensate: `compensate(result)` undoes the step if the job later fails for good or is cancelled.
            fallback: `fallback(error)` gives the result once the step has failed for good.

        Raises:
            StepFailed: Its attempts are spent, or it raised `PermanentError`.
        """
        return await self._plan(Plan, "step", name, fn, args, **options).perform()

    async def transaction(
        self, name: str, fn: Callable[[Any, *Ts], Awaitable[T]], /, *args: *Ts, returns: object = None,
        compensate: Callable[[T], object] | None = None, fallback: Fallback[T] = None,
        using: Callable[[], object] | None = None, **options: Unpack[StepOptions],
    ) -> T:  # fmt: skip
        """A step that runs `fn(connection, *args)` in a transaction which also records it: exactly once.

        With `using`, a SQLAlchemy `async_sessionmaker` for the same database, `fn` is given a session instead.
        """
        plan = self._plan(TransactionPlan, "transaction", name, fn, args, returns, compensate, fallback, **options)
        plan.using = using
        return await plan.perform()  # type: ignore[no-any-return]

    @overload
    async def poll(
        self, name: str, check: Callable[[*Ts], Awaitable[T | Literal[False] | None]], /, *args: *Ts,
        every: Duration, returns: object = None, **options: Unpack[PollOptions],
    ) -> T: ...  # fmt: skip
    @overload
    async def poll(
        self, name: str, check: Callable[[*Ts], T | Literal[False] | None], /, *args: *Ts,
        every: Duration, returns: object = None, **options: Unpack[PollOptions],
    ) -> T: ...  # fmt: skip
    async def poll(
        self, name: str, check: Any, /, *args: Any, returns: Any = None, **options: Any
    ) -> Any:
        """Call `check(*args)` until it returns something other than None or False, holding no slot in between.

        Args:
            every: The first pause.
            max_every: The pause doubles up to this. Without it, it stays the same.
            timeout: After a last check at this deadline, raise `WaitTimeout`.
            wake_on: `(event, key)`. Such an event cuts the pause short.
        """
        plan = self._plan(PollPlan, "poll", name, check, args, returns)
        with checked(name):
            plan.pace(**options)
        return await plan.perform()

    async def sleep(self, name: str, until: Duration | datetime, /) -> None:
        """Release the job for a duration, counted from when this was first reached, or until a moment."""
        with checked(name):
            name, limit = self._name(name), deadline(until, "the duration")
        await wait(self._run, name, "sleep", **limit)

    async def now(self, name: str) -> datetime:
        """The database's time when this was first reached."""
        with checked(name):
            name = self._name(name)
        return datetime.fromtimestamp(float(await mark(self._run, name, "now")), UTC)

    @overload
    async def wait_for_event(
        self,
        name: str,
        event: TypedEvent[T],
        key: Key,
        *,
        timeout: Duration | None = None,
        since: datetime | None = None,
    ) -> T: ...
    @overload
    async def wait_for_event(
        self, name: str, event: str, key: Key, *, timeout: Duration | None = None, since: datetime | None = None
    ) -> JsonValue: ...
    async def wait_for_event(
        self, name: str, event: object, key: Key, *, timeout: Duration | None = None, since: datetime | None = None
    ) -> Any:
        """Release the job until an event of that name and key comes, and return its payload.

        Args:
            timeout: Raise `WaitTimeout` if none is published within this long of first getting here.
            since: See the events published from then on, whether or not other jobs have taken them.
        """
        with checked(name):
            name, choices = self._name(name), {"": (event_of(event), check.key_of(key, "key"))}
        return (await take_event(self._run, name, "event", choices, timeout, since))[1]

    async def wait_for_any(
        self, name: str, events: Mapping[str, tuple[TypedEvent[Any] | str, Key]], *,
        timeout: Duration | None = None, since: datetime | None = None,
    ) -> tuple[str, object]:  # fmt: skip
        """Wait for the first of several events, given as `{label: (event, key)}`. Returns its label and payload."""
        with checked(name):
            name, choices = self._name(name), event_choices(events)
        return await take_event(self._run, name, "any_event", choices, timeout, since)

    @overload
    async def publish(self, name: str, event: TypedEvent[None] | str, key: Key, payload: None = None) -> UUID: ...
    @overload
    async def publish(self, name: str, event: TypedEvent[T], key: Key, payload: T) -> UUID: ...
    @overload
    async def publish(self, name: str, event: str, key: Key, payload: object) -> UUID: ...
    async def publish(self, name: str, event: object, key: Key, payload: object = None) -> UUID:
        """Publish an event once, however often the handler replays. Returns its id."""
        with checked(name):
            name = self._name(name)
        return await publish_once(self._run, name, event, key, payload)

    async def drop_compensations(self, name: str) -> None:
        """The point of no return: whatever happens later, the steps before this stay done."""
        with checked(name):
            name = self._name(name)
        await mark(self._run, name, "no_return")

    @overload
    async def call(
        self, name: str, job: TypedJob[None, T], *, timeout: Duration | None = None, **options: Unpack[ChildOptions]
    ) -> T: ...
    @overload
    async def call(
        self,
        name: str,
        job: TypedJob[C, T],
        payload: C,
        timeout: Duration | None = None,
        **options: Unpack[ChildOptions],
    ) -> T: ...
    @overload
    async def call(
        self,
        name: str,
        job: str,
        payload: object = None,
        timeout: Duration | None = None,
        **options: Unpack[ChildOptions],
    ) -> JsonValue: ...
    async def call(self, name: str, job: object, payload: object = None, timeout: object = None, **options: Any) -> Any:
        """Start a child and return its result, holding no slot meanwhile.

        Raises `JobFailed` or `JobCancelled` as the child ends, or `WaitTimeout`, which cancels the child.
        """
        with checked(name):
            brood, limit = Brood(self._run, self._name(name), job, options), optional_deadline(timeout)
        return (await brood.start_and_collect("call", [payload], limit))[0]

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
            brood, detach = Brood(self._run, self._name(name), job, options), check.flag(detach, "detach")
        return await brood.spawn(payload, detach)

    @overload
    async def map(
        self, name: str, job: TypedJob[C, T], payloads: Iterable[C | WithOptions[C]], *,
        return_exceptions: Literal[False] = False, **options: Unpack[MapOptions],
    ) -> list[T]: ...  # fmt: skip
    @overload
    async def map(
        self, name: str, job: TypedJob[C, T], payloads: Iterable[C | WithOptions[C]], *,
        return_exceptions: bool, **options: Unpack[MapOptions],
    ) -> list[T | JobFailed | JobCancelled]: ...  # fmt: skip
    @overload
    async def map(
        self, name: str, job: str, payloads: Iterable[object], *,
        return_exceptions: bool = False, **options: Unpack[MapOptions],
    ) -> list[object]: ...  # fmt: skip
    async def map(
        self, name: str, job: object, payloads: object, parallelism: int | None = None,
        return_exceptions: bool = False, timeout: object = None, **options: Any,
    ) -> Any:  # fmt: skip
        """Start a child for each payload, up to 100,000, and return their results in that order.

        Args:
            parallelism: At most this many are under way at once.
            return_exceptions: Put each `JobFailed` or `JobCancelled` in the list. Otherwise the first one is raised,
                and cancels the other children.
            timeout: Raise `WaitTimeout`, and cancel the children that have not ended.
        """
        with checked(name):
            brood, limit = Brood(self._run, self._name(name), job, options), optional_deadline(timeout)
            parallelism = check.optional_integer(parallelism, "parallelism")
            tolerant, items = check.flag(return_exceptions, "return_exceptions"), within_limit(payloads)
        return await brood.start_and_collect("map", items, limit, parallelism, tolerant)

    def _name(self, name: object) -> str:
        return self._prefix + step_name(name)

    def _plan(
        self, kind_of_plan: type[PlanT], kind: StepKind, name: str, fn: object, args: tuple[Any, ...],
        returns: object = None, compensate: object = None, fallback: object = None,
        retry: object = None, timeout: object = None, **unknown: object,
    ) -> PlanT:  # fmt: skip
        with checked(name):
            if unknown:
                raise WrongType(f"{min(unknown)} is no option; to pass it to the function, use functools.partial")
            fn = function(fn, "fn")
            return kind_of_plan(
                self._run, self._name(name), kind, fn, args,
                self._run.host.drafter.codecs.of(result_annotation(fn) if returns is None else returns),
                None if retry is None else policy_of(retry),
                check.optional_seconds(timeout, "timeout", positive=True),
                None if compensate is None else function(compensate, "compensate"),
                None if fallback is None else function(fallback, "fallback"),
            )  # fmt: skip


@cache
def _occurrence_adapter() -> TypeAdapter[Occurrence]:
    return TypeAdapter(Occurrence)
