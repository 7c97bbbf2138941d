"""Steps that the database decides: sleeps, events, and those that only record something."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from bikesched._base.errors import WaitTimeout
from bikesched._model.info import StepKind
from bikesched._run.arguments import when
from bikesched._run.journal import Step
from bikesched._store.steps import Effect

if TYPE_CHECKING:
    from bikesched._run.run import Run


async def wait(run: Run, name: str, kind: StepKind, prepare: Callable[[], Effect] | None = None, **detail: Any) -> Step:
    """Record a wait if it is new, with what `prepare` makes, and return it once it is settled."""
    step = await run.journal.reach(name, kind)
    if step.state in ("new", "due"):
        effect = prepare() if prepare and step.state == "new" else None
        if children := detail.get("children"):
            step.child_count = children["count"] = step.child_count or children["count"]
        detail["creates"] = effect and True
        await run.journal.write(step, run.journal.draft(step, "waiting", detail=detail), effect)
    while step.state == "waiting":
        await run.branches.park(name)
    if run.outcome is not None:
        await run.branches.refuse()
    await run.journal.deliver(step)
    if step.state == "timed_out":
        raise WaitTimeout(name)
    return step


async def mark(run: Run, name: str, kind: StepKind, prepare: Callable[[], tuple[str, Effect]] | None = None) -> str:
    """Record a step that is done as soon as it is stored, with what `prepare` makes. Returns its result."""
    step = await run.journal.reach(name, kind)
    if step.state == "new":
        result, effect = prepare() if prepare else (None, None)
        await run.journal.write(step, run.journal.draft(step, "succeeded", result), effect)
        if run.outcome is not None:
            await run.branches.refuse()
    await run.journal.deliver(step)
    return step.result or ""


def deadline(limit: object, argument: str) -> dict[str, Any]:
    """A duration or a moment, as `bikesched_record_steps` reads it."""
    limit = when(limit, argument)
    return {"until" if isinstance(limit, datetime) else "timeout": limit}


def optional_deadline(timeout: object) -> dict[str, Any]:
    return {} if timeout is None else deadline(timeout, "timeout")
