"""Undoing a job's steps, last first."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bikesched._base.errors import ErrorInfo, PermanentError, SerializationError, StepFailed
from bikesched._run.children import Children
from bikesched._run.protocols import JobContext
from bikesched._run.step import Call, Step
from bikesched._run.steps.compensable import CompensablePlan
from bikesched._run.steps.plan import Plan
from bikesched._run.unwind.children import ChildrenPlan
from bikesched._run.unwind.records import CHILDREN_UNDONE, outcome_record, own_steps, undo_record
from bikesched._run.unwind.retries import with_least_attempts
from bikesched._run.unwind.search import Search, find_plans
from bikesched._run.unwind.unknown import FRESH_ATTEMPTS, AbortPlan, OutcomePlan

PARENT_KINDS = ("call", "spawn", "map")


async def compensate(run: JobContext, payload: Callable[[], object]) -> list[str]:
    """Returns a sentence for each thing that could not be undone. `payload` loads a fresh payload for each replay."""
    own = own_steps(run)
    no_return = max((step.sequence for step in own if step.kind == "no_return"), default=0)
    later = [step for step in own if step.sequence > no_return]
    problems = await _check_children(run, {step.name for step in later if step.kind in PARENT_KINDS})
    owed = [Undoing(run, step) for step in later if step.compensable or step.unknown_calls]
    # The point of no return keeps results. It does not keep a call that the handler was told had failed.
    earlier = [step for step in own if step.sequence < no_return and step.settled and step.unknown_calls]
    return problems + await undo(run, payload, owed + [Undoing(run, step, keeps_result=True) for step in earlier])


async def undo(run: JobContext, payload: Callable[[], object], owed: list[Undoing]) -> list[str]:
    """Perform what is left of these, the last step first. Returns a sentence for each thing that still stands."""
    owed = sorted(owed, key=lambda undoing: -undoing.step.sequence)
    pending = [undoing for undoing in owed if undoing.pending]
    async with find_plans(run, payload, {undoing.step.name for undoing in pending}) as search:
        for undoing in pending:
            await undoing.perform(search)
    return [problem for undoing in owed for problem in undoing.problems]


async def _check_children(run: JobContext, steps: set[str]) -> list[str]:
    """A job is not undone while one of its children is not."""
    children = await run.node.steps.children_not_undone(run.id) if steps else []
    problems = [
        f"step {child['step']!r}: its child {child['id']} could not be undone"
        for child in children
        if child["step"] in steps
    ]
    if problems or CHILDREN_UNDONE in run.journal.steps:
        await _record(run, CHILDREN_UNDONE, "; ".join(problems[:5]))
    return problems


class CompensationPlan(Plan):
    """A retry by hand must know that it began, even if its node died and the undoing was then given up."""

    async def call(self, step: Step) -> Any:
        await self.record_beginning(step)
        return await super().call(step)


class Undoing:
    """The undoing of one step. The step has up to three effects: its recorded result (`None` here), and each of its
    unknown calls. With `keeps_result`, only the unknown calls are undone."""

    def __init__(self, run: JobContext, step: Step, keeps_result: bool = False) -> None:
        self.step = step
        self._run = run
        self._effects: list[Call | None] = [*step.unknown_calls]
        if step.state == "succeeded" or not step.unknown_calls:
            self._effects.insert(0, None)
        self._owed = [call for call in self._effects if call is not None or not keeps_result]

    @property
    def pending(self) -> list[Call | None]:
        return [call for call in self._owed if not (self._undo(call).settled or self._left_nothing(call))]

    @property
    def problems(self) -> list[str]:
        records = map(self._undo, self._owed)
        return [f"step {self.step.name!r}: {record.error_info}" for record in records if record.state == "failed"]

    async def perform(self, search: Search) -> None:
        plan = search.found.get(self.step.name)
        if self.step.label == "resolved" and plan is not None and plan.compensate is None:
            return  # an operator gave its result, and whether it has a compensation was not known then
        if isinstance(plan, Plan):
            plan.drop_late_abort(self.step)
        if isinstance(plan, Children) and plan.compensate is not None:
            await _perform(
                self._compensation(ChildrenPlan, None, plan.compensate, (), subject=self.step, result_codec=plan.codec)
            )
        elif isinstance(plan, CompensablePlan) and (plan.compensate is not None or plan.abort is not None):
            # Find every outcome first: a call that is repeated after a compensation could bring the effect back.
            for call in self.pending:
                if call is not None and plan.abort is None:
                    await self._find_outcome(plan, call)
            for call in self.pending:
                await self._undo_effect(plan, call)
        elif self.step.compensable:  # otherwise it is a timeout that version 1 stored, of a step that cannot be undone
            cause = f"; {search.obstacle}" if search.obstacle and plan is None else ""
            for call in self.pending:
                await self._refuse(call, f"the handler no longer reaches it with compensate={cause}")

    async def _find_outcome(self, plan: Plan, call: Call) -> None:
        run, step = self._run, self.step
        fn, args = plan.fn, plan.args
        if call == "fallback":
            error = step.error_info if step.error else ErrorInfo("StepFailed", f"step {step.name!r} failed")
            fn, args = (plan.fallback, (error,)) if plan.fallback else (_raise_if_any, ("it no longer has a fallback",))
        await _perform(
            OutcomePlan(
                run,
                outcome_record(run, step, call).name,
                "compensation",
                fn,
                args,
                plan.codec,
                retry=replace(with_least_attempts(run, plan.retry), attempts=FRESH_ATTEMPTS),
                timeout=plan.timeout or run.run_timeout,
                compensate=plan.compensate,
                process=plan.process and call == "function",
                limits=plan.limits if call == "function" else None,
                subject=step,
                unknown_call=call,
                undo_name=self._undo(call).name,
            )
        )

    async def _undo_effect(self, plan: CompensablePlan, call: Call | None) -> None:
        source = self._source(call)
        if source.state == "succeeded":
            await self._compensate(plan, call, source.result or "")
        elif call is None:  # only version 1 stored this
            await self._refuse(call, "its result could not be stored, and undoing it on the spot failed")
        elif plan.abort is None:
            await self._refuse(call, f"its outcome is unknown, and fresh attempts ended in {source.error_info}")
        else:
            key = plan.current_call(self.step, call).key
            await _perform(self._compensation(AbortPlan, call, plan.abort, (key,), plan, subject=self.step))

    async def _compensate(self, plan: Plan, call: Call | None, text: str) -> None:
        # A fallback may have looked up what the function did. The same result is one effect, and is undone once.
        earlier = [self._source(each).result for each in self._effects[: self._effects.index(call)]]
        if plan.compensate is None and not self.step.unknown_calls:
            await self._refuse(call, "the handler no longer reaches it with compensate=")
        elif (
            plan.compensate is None or plan.codec is None or any(one and plan.codec.same(text, one) for one in earlier)
        ):
            await _record(self._run, self._undo(call).name)
        else:
            try:
                result = plan.codec.load(text, "its recorded result")
            except SerializationError as error:
                await self._refuse(call, str(error))
            else:
                await _perform(self._compensation(CompensationPlan, call, plan.compensate, (result,), plan))

    def _compensation(
        self,
        plan_class: type[Plan],
        call: Call | None,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        like: Plan | None = None,
        **fields: Any,
    ) -> Plan:
        """It has the retry policy and the timeout of the step that it undoes, or else the job's."""
        run = self._run
        retry, timeout = (like.retry, like.timeout) if like else (None, None)
        retry, timeout = with_least_attempts(run, retry), timeout or run.run_timeout
        return plan_class(run, self._undo(call).name, "compensation", fn, args, None, retry, timeout, **fields)

    async def _refuse(self, call: Call | None, reason: str) -> None:
        await _record(self._run, self._undo(call).name, reason)

    def _undo(self, call: Call | None) -> Step:
        return undo_record(self._run, self.step, call)

    def _source(self, call: Call | None) -> Step:
        """The record that has, or will have, the effect's result."""
        return self.step if call is None else outcome_record(self._run, self.step, call)

    def _left_nothing(self, call: Call | None) -> bool:
        source = self._source(call)
        return call is not None and source.state == "succeeded" and source.result is None


async def _perform(plan: Plan) -> None:
    with suppress(StepFailed):
        await plan.perform()


async def _record(run: JobContext, name: str, problem: str = "") -> None:
    """Record a compensation that has nothing to call: as failed if there is a problem, and otherwise as done."""
    await _perform(Plan(run, name, "compensation", _raise_if_any, (problem,), None))


async def _raise_if_any(problem: str) -> None:
    if problem:
        raise PermanentError(problem)
