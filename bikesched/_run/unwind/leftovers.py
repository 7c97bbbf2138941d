"""What a handler that returns may leave behind: effects of steps whose results it never got.

Its result is recorded first, and a further run undoes the leftovers. That run does not go on with the handler, which
could otherwise take another way and use what has been undone.
"""

from __future__ import annotations

import json
from collections.abc import Callable

from bikesched._run.protocols import JobContext
from bikesched._run.step import UNWINDING, Step
from bikesched._run.unwind.compensations import Undoing, undo
from bikesched._run.unwind.records import RETURNED, own_steps


def record_leftovers(run: JobContext, result: str | None) -> bool:
    """If there are any, begin to record them with the handler's result, and return True."""
    journal = run.journal
    undoable = [
        step
        for step in journal.steps.values()
        if (step.compensable or step.unknown_calls) and not step.name.startswith(UNWINDING)
    ]
    if not undoable:
        return False
    unused = [step.name for step in undoable if _is_unused(step) and step.name in journal.reached]
    if not unused and not any(step.unknown_calls for step in undoable):
        return False
    record = journal.add(RETURNED, "compensation")
    text = json.dumps({"result": result, "unused": unused})
    journal._write_late(record, journal.next_revision(record, "succeeded", text), None)
    return True


async def undo_leftovers(run: JobContext, payload: Callable[[], object]) -> tuple[str | None, list[str]]:
    """Returns the handler's result, and a sentence for each thing that could not be undone."""
    returned = json.loads(run.journal.steps[RETURNED].result or "")
    unused = set(returned["unused"])
    leftovers = [step for step in own_steps(run) if step.unknown_calls or step.name in unused]
    owed = [Undoing(run, step, keeps_result=step.name not in unused) for step in leftovers]
    return returned["result"], await undo(run, payload, owed)


def _is_unused(step: Step) -> bool:
    """Whether it finished after its branch was cancelled. One with a place in the completion order was handed over."""
    finished = step.state == "succeeded" and step.kind in ("step", "transaction")
    return finished and not step.delivered and step.order is None
