"""What a handler that returns or restarts may leave behind: effects of steps whose outcomes are unknown.

Its result is recorded first, and a further run undoes the leftovers. That run does not go on with the handler, which
could otherwise take another way and use what has been undone.
"""

from __future__ import annotations

import json
from collections.abc import Callable

from bikesched._run.outcome import Outcome
from bikesched._run.output import HANDLER_STEP, close_attempt
from bikesched._run.protocols import JobContext
from bikesched._run.step import UNWINDING
from bikesched._run.unwind.compensations import Undoing, undo
from bikesched._run.unwind.records import RETURNED, own_steps


def record_leftovers(run: JobContext, outcome: Outcome) -> bool:
    """If there are any, begin to record them with the handler's result or new payload, and return True."""
    journal = run.journal
    if not any(step.unknown_calls and not step.name.startswith(UNWINDING) for step in journal.steps.values()):
        return False
    record = journal.add(RETURNED, "compensation")
    text = json.dumps({"kind": outcome.kind, "result": outcome.result})
    emitted = close_attempt(run, HANDLER_STEP, kept=True)  # another run will end the job
    journal.write_late(record, journal.next_revision(record, "succeeded", text), emitted)
    return True


async def undo_leftovers(run: JobContext, payload: Callable[[], object]) -> tuple[Outcome, list[str]]:
    """Returns the handler's outcome, and a sentence for each thing that could not be undone."""
    returned = json.loads(run.journal.steps[RETURNED].result or "")
    owed = [Undoing(run, step, keeps_result=True) for step in own_steps(run) if step.unknown_calls]
    return Outcome(returned["kind"], returned["result"]), await undo(run, payload, owed)
