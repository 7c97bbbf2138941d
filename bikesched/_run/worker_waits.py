"""What a run does while its function waits for a free thread or process."""

from __future__ import annotations

import asyncio
from typing import Protocol

from bikesched._base.errors import Suspended
from bikesched._run.branches import Branches
from bikesched._run.context import RunIdentity, current_step
from bikesched._run.countdown import Countdown
from bikesched._run.outcome import Outcome
from bikesched._run.workers.capacity import Capacity

RELEASE_AFTER = 0.5  # seconds that a job waits for a worker of this node, before any node may have it


class WaitingRun(RunIdentity, Protocol):
    """What a wait needs of its run. `Run` documents the members."""

    countdown: Countdown | None
    awaiting_workers: int

    @property
    def branches(self) -> Branches: ...


async def wait_for_worker(
    run: WaitingRun, may_release: bool, ready: asyncio.Future[None], capacity: Capacity | None
) -> None:
    """If the run has nothing else to do, its `run_timeout` stands still, and a long wait releases the job.

    The attempt then ends as it does after `job.postpone`, so it is not counted.
    """
    if capacity is not None:
        capacity.note_wanted_by(run.handler.job.name)
    if permit := current_step()._permit:
        permit.used = False
    run.awaiting_workers += 1
    try:
        while not ready.done():
            _pause_if_idle(run)
            await asyncio.wait([ready], timeout=RELEASE_AFTER)
            if may_release and capacity is not None and not ready.done() and _only_waits(run):
                run.branches.leaving = run.branches.leaving or Outcome("released")
                current_step()._postponed = True
                raise Suspended
        if permit:
            await permit.begin_after_wait(current_step().name)
    finally:
        run.awaiting_workers -= 1
        _pause_if_idle(run)


def _only_waits(run: WaitingRun) -> bool:
    return run.awaiting_workers >= max(run.branches.steps_in_flight, 1)


def _pause_if_idle(run: WaitingRun) -> None:
    if run.countdown is None:
        return
    if _only_waits(run):
        run.countdown.pause()
    else:
        run.countdown.resume()
