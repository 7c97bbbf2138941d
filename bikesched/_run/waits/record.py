"""Recording a wait or a plain fact as a step."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import Any

from bikesched._base.errors import WaitTimeout
from bikesched._model.info import StepKind
from bikesched._run.arguments import when
from bikesched._run.protocols import WaitContext
from bikesched._run.step import Step
from bikesched._store.steps import Effect


async def wait(
    run: WaitContext,
    name: str,
    kind: StepKind,
    prepare: Callable[[], Effect] | None = None,
    settled: str | None = None,
    **detail: Any,
) -> Step:
    """Record a wait if it is new, and return it once it is settled.

    `prepare` makes the children to store with it. `settled` is a result to record instead of waiting.
    """
    step = await run.journal.reach(name, kind)
    if step.state in ("new", "due"):
        effect = prepare() if prepare and step.child_count is None else None  # a retry may keep its children
        if children := detail.get("children"):
            step.child_count = children["count"] = step.child_count or children["count"]
        detail["creates"] = effect and True
        write = run.journal.next_revision(step, "waiting" if settled is None else "succeeded", settled, detail=detail)
        await run.journal.write(step, write, effect)
    while step.state == "waiting":
        await run.branches.park(name)
    if run.outcome is not None:
        await run.branches.refuse()
    await run.journal.deliver(step)
    if step.state == "timed_out":
        raise WaitTimeout(name)
    return step


async def record_once(
    run: WaitContext, name: str, kind: StepKind, prepare: Callable[[], tuple[str, Effect]] | None = None, **detail: Any
) -> str:
    """Record a step that succeeds by being stored, and return its result. `prepare` makes that and its effect."""
    step = await run.journal.reach(name, kind)
    if step.state in ("new", "due"):
        result, effect = prepare() if prepare else (None, None)
        await run.journal.write(step, run.journal.next_revision(step, "succeeded", result, detail=detail), effect)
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
