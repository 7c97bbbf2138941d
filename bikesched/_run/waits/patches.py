"""`job.patched()`: telling the calls that lie behind a job from those that are new."""

from __future__ import annotations

from bikesched._run.protocols import WaitContext


async def is_patched(run: WaitContext, name: str) -> bool:
    """The step's result is the number of the first call that was True. Earlier calls are False on every replay."""
    journal = run.journal
    await journal.enter(name)
    call = journal.patch_calls[name] = journal.patch_calls.get(name, 0) + 1
    if name not in journal.steps:
        if journal.retraces:
            return False
        step = journal.add(name, "patch")
        step.result = str(call)
        await journal.write(step, journal.next_revision(step, "succeeded", step.result))
        if run.outcome is not None:
            await run.branches.refuse()
    return call >= int(journal.steps[name].result or "")
