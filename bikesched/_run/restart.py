"""`job.restart()`: ending a run so that the handler starts again with a new payload and no steps."""

from __future__ import annotations

from functools import partial
from itertools import count
from typing import NoReturn

from bikesched._base.errors import ErrorInfo, UsageError
from bikesched._run.arguments import checked
from bikesched._run.context import stepping
from bikesched._run.outcome import Outcome, permanent
from bikesched._run.protocols import WaitContext
from bikesched._run.step import RESERVED
from bikesched._store.mailboxes import step_with_live_child


async def restart(run: WaitContext, payload: object) -> NoReturn:
    """A restart counts as a step, so that a changed handler cannot restart a job that is past this place.

    Only a refusal is recorded, which a replay then raises again.
    """
    if run.unwinding:
        raise permanent(UsageError("job.restart() cannot be called in a failure handler or a compensation"))
    if (inside := stepping.get()) is not None:
        raise permanent(UsageError(f"job.restart() is inside step {inside.name!r}. Call it from the handler"))
    journal = run.journal
    name = next(name for n in count(1) if (name := f"{RESERVED}restart-{n}") not in journal.reached)
    step = await journal.reach(name, "restart")
    if not step.settled:
        with checked(None):
            text = run.node.builder.dumper(run.handler.payload_type)(payload, "the payload of job.restart()")
        if (obstacle := await _obstacle(run)) is None:
            await run.branches.leave(Outcome("restarted", text))
        refusal = ErrorInfo("UsageError", f"job.restart() was called while {obstacle}")
        await journal.write(step, journal.next_revision(step, "failed", detail={"error": refusal}))
    if run.outcome is not None:
        await run.branches.refuse()
    await journal.deliver(step)
    raise permanent(UsageError(step.error_info.message))


async def _obstacle(run: WaitContext) -> str | None:
    if parents := [step.name for step in run.journal.steps.values() if step.kind in ("call", "spawn", "map")]:
        with run.branches.kept_awake():
            step = await run.node.database.for_engine.run(partial(step_with_live_child, job_id=run.id, steps=parents))
        if step is not None:
            return f"step {step!r} has a child that has not ended. Wait for it, or spawn it with detach=True"
    return "a step is running. Await its task, or cancel it" if run.branches.runs_wanted_step else None
