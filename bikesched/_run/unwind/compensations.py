"""Running the compensations of a job's steps, last first."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from bikesched._base.errors import PermanentError, SerializationError, StepFailed
from bikesched._model.retry import Retry
from bikesched._run.protocols import JobContext
from bikesched._run.step import UNDO, UNWINDING, Step
from bikesched._run.steps.compensable import cut_short
from bikesched._run.steps.plan import Plan
from bikesched._run.unwind.retries import with_least_attempts
from bikesched._run.unwind.search import Search, find_plans


async def _finish_steps_cut_short(run: JobContext, payload: Callable[[], object]) -> None:
    """A step that was cut short may have had its effect. One more attempt, under the same key, gets its result."""
    names = [step.name for step in own_steps(run) if cut_short(step)]
    async with find_plans(run, payload, set(names)) as search:
        for plan in search.found.values():
            if plan.compensate is not None:
                with suppress(StepFailed, SerializationError):
                    await replace(plan, run=run, retry=Retry(attempts=1), fallback=None).perform()


async def compensate(run: JobContext, payload: Callable[[], object], crashed: bool) -> list[Step]:
    """Returns the compensations that failed for good. `payload` loads a fresh payload for each replay."""
    if not crashed:  # after a crash, one more attempt could kill this process too
        await _finish_steps_cut_short(run, payload)
    own = own_steps(run)
    no_return = max((step.sequence for step in own if step.kind == "no_return"), default=0)
    owed = [step for step in own if step.compensable and step.sequence > no_return]
    owed = sorted((step for step in owed if not (crashed and cut_short(step))), key=lambda step: -step.sequence)
    undos = [run.journal.steps.setdefault(UNDO + s.name, Step(UNDO + s.name, "compensation")) for s in owed]
    pending = [(s, undo) for s, undo in zip(owed, undos, strict=True) if undo.state not in ("succeeded", "failed")]
    async with find_plans(run, payload, {step.name for step, _ in pending}) as search:
        for step, undo in pending:
            undo.generation = step.generation  # a step that is done anew is undone under a new key
            with suppress(StepFailed):
                await _compensation(run, step, search).perform()
    return [undo for undo in undos if undo.state == "failed"]


def own_steps(run: JobContext) -> list[Step]:
    """The steps of the handler, without those that unwinding adds."""
    return [step for step in run.journal.steps.values() if not step.name.startswith(UNWINDING)]


def _compensation(run: JobContext, step: Step, search: Search) -> Plan:
    undo = partial(Plan, run, UNDO + step.name, "compensation", codec=None)
    plan = search.found.get(step.name)
    if step.state == "failed":
        return undo(_refuse, ("its result could not be stored, and undoing it on the spot failed",))
    if plan is None or plan.compensate is None or plan.codec is None:
        cause = f"; {search.obstacle}" if search.obstacle and plan is None else ""
        return undo(_refuse, (f"the handler no longer reaches it with compensate={cause}",))
    if step.state != "succeeded":
        return undo(_refuse, ("it was cut short, and may have had its effect",))
    try:
        result = plan.codec.load(step.result or "", "its recorded result")
    except SerializationError as error:
        return undo(_refuse, (str(error),))
    timeout = plan.timeout or run.run_timeout
    return undo(plan.compensate, (result,), retry=with_least_attempts(run, plan.retry), timeout=timeout)


async def _refuse(reason: str) -> None:
    raise PermanentError(reason)
