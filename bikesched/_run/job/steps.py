"""The methods of `Job` that call a function and record what came of it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol, TypeVar, TypeVarTuple, Unpack, overload

from bikesched._base.arguments import Duration, flag, seconds
from bikesched._base.errors import ErrorInfo, InvalidArgument, WrongType
from bikesched._codec.annotations import result_annotation
from bikesched._model.info import StepKind
from bikesched._model.retry import policy_of
from bikesched._model.shared_limits import needs_of
from bikesched._model.typed import FunctionStepOptions, PollOptions, StepOptions
from bikesched._run.arguments import blame, checked, function
from bikesched._run.context import StepWrapper
from bikesched._run.job.basics import JobBasics
from bikesched._run.steps.compensable import CompensablePlan
from bikesched._run.steps.plan import Plan
from bikesched._run.steps.poll import PollPlan
from bikesched._run.steps.transaction import TransactionPlan
from bikesched._run.waits.record import record_once
from bikesched._store.session import Connection

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
SessionT = TypeVar("SessionT")
PlanT = TypeVar("PlanT", bound=Plan)

Compensation = Callable[[T], object] | None
Fallback = Callable[[ErrorInfo], T | Awaitable[T]] | None


class BlockingSession(Protocol):
    def commit(self) -> None: ...


class JobSteps(JobBasics):
    __slots__ = ()

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Ts], object],
        /,
        *args: *Ts,
        returns: type[T],
        compensate: Compensation[T] = None,
        abort: Callable[[str], object] | None = None,
        fallback: Fallback[T] = None,
        **options: Unpack[FunctionStepOptions],
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Ts], Awaitable[T]],
        /,
        *args: *Ts,
        returns: object = None,
        compensate: Compensation[T] = None,
        abort: Callable[[str], object] | None = None,
        fallback: Fallback[T] = None,
        **options: Unpack[FunctionStepOptions],
    ) -> T: ...
    @overload
    async def step(
        self,
        name: str,
        fn: Callable[[*Ts], T],
        /,
        *args: *Ts,
        returns: object = None,
        compensate: Compensation[T] = None,
        abort: Callable[[str], object] | None = None,
        fallback: Fallback[T] = None,
        **options: Unpack[FunctionStepOptions],
    ) -> T: ...
    # mypy takes no implementation for overloads with *Ts and keywords, hence the ignores here and below.
    async def step(self, name: str, fn: Any, /, *args: Any, **options: Any) -> Any:  # type: ignore[misc]
        """Run `fn(*args)` and commit its result; on a replay, return that result.

        A coroutine function is awaited, and any other callable runs in a worker thread.

        Keyword Args:
            returns: The result's type, if `fn` has no annotation that says it.
            retry: The policy for this step. The default is the job's.
            timeout: The limit for one attempt, from when it has its `limits`.
            limits: A `Limit`, or a dict from each to this step's cost. Every attempt waits until all have room.
            compensate: `compensate(result)` undoes the step if the job later fails for good or is cancelled.
            abort: `abort(key)` undoes the step in that case if it began and has no result. `key` is the step's.
            fallback: `fallback(error)` gives the result once the step has failed for good.
            process: Run `fn` in a worker process, which a timeout or a cancel can kill.
            catch_up: Jobs that were past this place before the step was added run it too.

        Raises:
            StepFailed: Its attempts are spent, or it raised `PermanentError`.
        """
        undoable = options and (options.get("compensate") is not None or options.get("abort") is not None)
        if not undoable and isinstance(name, str) and (recorded := self._run.journal.steps.get(name)):
            undoable = bool(recorded.compensable and recorded.unknown_calls)  # before a deploy removed the option
        return await self._plan(CompensablePlan if undoable else Plan, "step", name, fn, args, options).perform()

    @overload
    async def transaction(
        self,
        name: str,
        fn: Callable[[Connection, *Ts], Awaitable[T]],
        /,
        *args: *Ts,
        using: None = None,
        returns: object = None,
        compensate: Compensation[T] = None,
        fallback: Fallback[T] = None,
        **options: Unpack[StepOptions],
    ) -> T: ...
    @overload
    async def transaction(
        self,
        name: str,
        fn: Callable[[SessionT, *Ts], Awaitable[T]],
        /,
        *args: *Ts,
        using: Callable[[], SessionT],
        returns: object = None,
        compensate: Compensation[T] = None,
        fallback: Fallback[T] = None,
        **options: Unpack[StepOptions],
    ) -> T: ...
    @overload
    async def transaction(
        self,
        name: str,
        fn: Callable[[Any, *Ts], T],
        /,
        *args: *Ts,
        using: str | Callable[[], BlockingSession],
        returns: object = None,
        compensate: Compensation[T] = None,
        fallback: Fallback[T] = None,
        **options: Unpack[StepOptions],
    ) -> T: ...
    async def transaction(self, name: str, fn: Any, /, *args: Any, **options: Any) -> Any:  # type: ignore[misc]
        """A step that runs `fn(connection, *args)` in a transaction which also records it: exactly once.

        It takes the options of `step` but `abort` and `process`. With `using`, a SQLAlchemy `async_sessionmaker` for
        the same database, `fn` is given a session instead of an asyncpg connection. With a blocking `sessionmaker`, or
        the alias of a Django database, it is a plain function that is given a session or Django's connection.
        """
        using = options.pop("using", None)
        plan = self._plan(TransactionPlan, "transaction", name, fn, args, options)
        if plan.abort is not None:
            raise blame(WrongType("a transaction takes no abort=: one that has no result was rolled back"), name)
        if plan.process:
            raise blame(WrongType("a transaction takes no process=: its connection cannot leave the node"), name)
        plan.using = using
        return await plan.perform()

    @overload
    async def poll(
        self,
        name: str,
        check: Callable[[*Ts], Awaitable[T | Literal[False] | None]],
        /,
        *args: *Ts,
        every: Duration,
        returns: object = None,
        **options: Unpack[PollOptions],
    ) -> T: ...
    @overload
    async def poll(
        self,
        name: str,
        check: Callable[[*Ts], T | Literal[False] | None],
        /,
        *args: *Ts,
        every: Duration,
        returns: object = None,
        **options: Unpack[PollOptions],
    ) -> T: ...
    async def poll(self, name: str, check: Any, /, *args: Any, **options: Any) -> Any:  # type: ignore[misc]
        """Call `check(*args)` until it returns something other than None or False, holding no slot in between.

        Keyword Args:
            every: The first pause.
            max_every: The pause doubles up to this. Without it, it stays the same.
            timeout: After a last check at this deadline, raise `WaitTimeout`.
            wake_on: `(event, key)`. Such an event cuts the pause short.
            returns: The result's type, if `check` has no annotation that says it.
        """
        plan = self._plan(
            PollPlan,
            "poll",
            name,
            check,
            args,
            {key: options.pop(key) for key in ("returns", "catch_up") if key in options},
        )
        with checked(name):
            plan.configure(**options)
        return await plan.perform()

    async def drop_compensations(self, name: str, *, catch_up: bool = False) -> None:
        """The point of no return: whatever happens later, the steps before this stay done."""
        with checked(name):
            name = self._name(name, catch_up)
        await record_once(self._run, name, "no_return")

    def wrap_steps(self, wrapper: StepWrapper) -> None:
        """For middleware: enter the context manager `wrapper(step)` around each attempt of a step in this run."""
        self._run.step_wrappers += (wrapper,)

    def _plan(
        self,
        plan_class: type[PlanT],
        kind: StepKind,
        name: str,
        fn: Any,
        args: tuple[Any, ...],
        options: dict[str, Any],
    ) -> PlanT:
        try:
            fn, returns = function(fn, "fn"), options.pop("returns", None)
            codec = self._run.node.builder.codecs.of(result_annotation(fn) if returns is None else returns)
            plan = plan_class(
                self._run, self._name(name, options.pop("catch_up", False), fn=fn, args=args), kind, fn, args, codec
            )
            for option, value in options.items():
                if option not in _OPTIONS:
                    raise WrongType(f"{option} is no option; to pass it to the function, use functools.partial")
                if value is not None:
                    setattr(plan, option, _OPTIONS[option](value, option))
        except InvalidArgument as error:
            raise blame(error, name) from None
        return plan


_OPTIONS: dict[str, Callable[[Any, str], object]] = {
    "retry": lambda value, _: policy_of(value),
    "timeout": lambda value, name: seconds(value, name, positive=True),
    "compensate": function,
    "abort": function,
    "fallback": function,
    "limits": needs_of,
    "process": flag,
}
