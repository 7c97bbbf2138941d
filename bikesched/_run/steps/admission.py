"""Getting room for a step's next attempt, and giving it back when the call is really over."""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections.abc import Callable

from bikesched._base.errors import InvalidArgument
from bikesched._base.tasks import spawn
from bikesched._model.shared_limits import Need
from bikesched._run.outcome import permanent
from bikesched._run.permit import Permit
from bikesched._run.protocols import StepContext
from bikesched._run.step import Step
from bikesched._run.steps.timed_call import TimedCall
from bikesched._run.workers.threads import Caller
from bikesched._store.limit_batches import Asker, Grant, Refusal
from bikesched._store.steps import StepWrite

logger = logging.getLogger("bikesched")

ASK_AGAIN_AFTER = 10.0  # seconds, for a cost that fits some node's declaration of a limit, but not the one in force

_lingering: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly


async def admit(
    run: StepContext, step: Step, needs: list[Need], next_revision: Callable[..., StepWrite]
) -> Permit | None:
    """None if the attempt cannot begin now. The step is then recorded as waiting, unless the run is ending."""
    limits = run.node.limits
    # A step that has waited may have been promised room, which it must take.
    if step.state == "new":
        if (reserves := limits.take(needs)) is None and (coming := limits.coming(needs)):
            await asyncio.wait(coming)
            if run.outcome is not None:
                return None
            reserves = limits.take(needs)
        if reserves is not None:
            return Permit.reserved(run, needs, reserves)
    share = f"{run.handler.job.name}\t{run.claim['group_key'] or ''}" if run.handler.limits.fair else None
    answer = await _request(run, asker := Asker(run.id, step.name, share), needs)
    if isinstance(answer, Refusal) and answer.verdict == "outdated":
        answer = await _request(run, asker._replace(adapted=True), await limits.store.adapt(needs))
    if isinstance(answer, Grant):
        if run.outcome is None and not run.node.stopping:
            return Permit.granted(run, answer)
        limits.store.give_back(answer)
        return None
    pause = answer.seconds if answer.verdict == "locked" else None
    if answer.verdict == "unfit":
        for need in needs:
            if need.too_large and not await limits.store.fits_elsewhere(need):
                need.impossible = True
                return Permit(run)  # the attempt fails: see `refuse_impossible`
        pause, names = ASK_AGAIN_AFTER, ", ".join(str(need.limit) for need in needs)
        logger.warning("job %s, step %r, waits, since it cannot fit %s as it is now in force", run.id, step.name, names)
    # The last attempt's error stays, and a duration of 0 says that this write ends no attempt.
    detail = {} if step.error is None else {"error": step.error_info, "compensable": False}
    await run.journal.write(step, next_revision(step, "waiting", pause=pause, **detail)._replace(duration=0))
    return None


async def _request(run: StepContext, asker: Asker, needs: list[Need]) -> Grant | Refusal:
    store = run.node.limits.store
    try:
        while True:
            asked = store.request(asker, needs)
            if isinstance(answer := await asked, Grant) or answer.verdict != "soon":
                return answer
            await asyncio.sleep(answer.seconds)
    except asyncio.CancelledError:
        if asked.done() and not asked.cancelled() and isinstance(answer := asked.result(), Grant):
            store.give_back(answer)
        leave_line(run, asker.step)
        raise


def leave_line(run: StepContext, step: str) -> None:
    """Called when a step is cancelled while it waits. If its handler did that, it must hold up no others."""
    if run.outcome is None or run.outcome.kind == "restarted":
        run.node.limits.store.request(Asker(run.id, step), [])


def refuse_impossible(needs: list[Need]) -> None:
    """Checked for each attempt and not for each call, so that a lowered limit does not fail the steps that are done."""
    for need in needs:
        if need.impossible:
            cost, declared = need.amount, need.limit._declaration
            raise permanent(InvalidArgument(f"a cost of {cost:,} can never fit {need.limit}, which has {declared}"))


def release(run: StepContext, permit: Permit, caller: Caller, timed: TimedCall | None, interrupted: bool) -> None:
    """A call that was abandoned is still using what the limit protects, so it keeps its places until it ends."""
    threads = run.node.executor.threads
    abandoned = timed.task if timed is not None and timed.abandoned else None
    permit.settle(complete=not (interrupted or (timed is not None and timed.expired)))
    if abandoned is None and not (permit.used and threads.has(caller)):
        permit.free_places()
        return
    threads.note_holders(caller, permit.holders)

    async def linger() -> None:
        if abandoned is not None:
            await asyncio.wait([abandoned])
        await threads.ended(caller)
        permit.free_places()

    _lingering.add(task := spawn(linger(), contextvars.Context()))
    task.add_done_callback(_lingering.discard)
