"""What a handler that returns may leave behind: effects of steps whose outcomes are unknown.

Its result is recorded first, and a further run undoes the leftovers. That run does not go on with the handler, which
could otherwise take another way and use what has been undone.
"""

from __future__ import annotations

import json
from collections.abc import Callable

from bikesched._run.protocols import JobContext
from bikesched._run.step import UNWINDING
from bikesched._run.unwind.compensations import Undoing, undo
from bikesched._run.unwind.records import RETURNED, own_steps


def record_leftovers(run: JobContext, result: str | None) -> bool:
    """If there are any, begin to record them with the handler's result, and return True."""
    journal = run.journal
    if not any(step.unknown_calls and not step.name.startswith(UNWINDING) for step in journal.steps.values()):
        return False
    record = journal.add(RETURNED, "compensation")
    text = json.dumps({"result": result})
    journal._write_late(record, journal.next_revision(record, "succeeded", text), None)
    return True


async def undo_leftovers(run: JobContext, payload: Callable[[], object]) -> tuple[str | None, list[str]]:
    """Returns the handler's result, and a sentence for each thing that could not be undone."""
    returned = json.loads(run.journal.steps[RETURNED].result or "")
    owed = [Undoing(run, step, keeps_result=True) for step in own_steps(run) if step.unknown_calls]
    return returned["result"], await undo(run, payload, owed)
