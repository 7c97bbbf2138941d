"""The steps that undoing adds to a job. functions/undoing.sql spells some of these names too."""

from __future__ import annotations

from bikesched._run.protocols import JobContext
from bikesched._run.step import UNDO, UNWINDING, Call, Step

CHILDREN_UNDONE = UNWINDING + "children-undone"
RETURNED = UNWINDING + "returned"  # keeps the handler's result while its leftovers are undone


def own_steps(run: JobContext) -> list[Step]:
    """The steps of the handler, without those that unwinding adds."""
    return [step for step in run.journal.steps.values() if not step.name.startswith(UNWINDING)]


def outcome_record(run: JobContext, step: Step, call: Call) -> Step:
    """The fresh attempts at an unknown call. If it succeeded with no result at all, the call left nothing to undo."""
    return _record(run, f"{UNWINDING}{call}-outcome:{step.name}", step)


def undo_record(run: JobContext, step: Step, call: Call | None = None) -> Step:
    """The undoing of the step's recorded result or, with `call`, of an unknown call."""
    first = call is None or (step.state != "succeeded" and call == step.unknown_calls[0])
    return _record(run, UNDO + step.name if first else f"{UNWINDING}undo-{call}:{step.name}", step)


def _record(run: JobContext, name: str, step: Step) -> Step:
    record = run.journal.steps.setdefault(name, Step(name, "compensation"))
    record.generation = step.generation  # a step that is done anew is undone under a new key
    return record
