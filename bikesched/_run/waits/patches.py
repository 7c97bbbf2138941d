"""`job.patched()`: telling the calls that lie behind a job from those that are new."""

from __future__ import annotations

from functools import partial

from bikesched._run.protocols import WaitContext
from bikesched._store.marks import was_interrupted


async def is_patched(run: WaitContext, name: str) -> bool:
    """The step's result is the number of the first call that was True. Earlier calls are False on every replay."""
    journal = run.journal
    await journal.enter(name)
    call = journal.patch_calls[name] = journal.patch_calls.get(name, 0) + 1
    if name not in journal.steps and (journal.retraces or not journal.writes or await _next_step_may_have_begun(run)):
        return False
    if name not in journal.steps:
        step = journal.add(name, "patch")
        step.result = str(call)
        await journal.write(step, journal.next_revision(step, "succeeded", step.result))
        if run.outcome is not None:
            await run.branches.refuse()
    return call >= int(journal.steps[name].result or "")


async def _next_step_may_have_begun(run: WaitContext) -> bool:
    """An interrupted run may have been inside a step of which there is no record. That step must keep its old name."""
    journal = run.journal
    if run.number == 1 or run.unwinding or journal.went_on:
        return False
    if journal.was_interrupted is None:
        run.branches.begin_write()  # so that the run does not suspend meanwhile
        try:
            stored = await run.node.database.for_engine.run(partial(was_interrupted, job_id=run.id))
        finally:
            run.branches.end_write()
        journal.was_interrupted = bool(journal.mark and journal.mark.interrupted) if stored is None else stored
        if run.outcome is not None:
            await run.branches.refuse()
    return journal.was_interrupted
