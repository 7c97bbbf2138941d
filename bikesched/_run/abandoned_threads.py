"""Keeping other work from overlapping a thread that has outlived its attempt.

A job that excludes others stays `running` until its threads have ended. Any other job goes on once its threads are
recorded, and whichever node would make the same call again waits for them.
"""

from __future__ import annotations

import asyncio
from typing import Protocol

from bikesched._base.backoff import Backoff
from bikesched._run.context import RunIdentity, current_step, running
from bikesched._run.permit import keep_run_until
from bikesched._run.protocols import StepContext
from bikesched._run.workers.threads import Caller
from bikesched._store.abandoned_threads import thread_runs_elsewhere

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 0.5  # seconds between looks at another node's thread


class EndingRun(StepContext, Protocol):
    """`Run` documents the members."""

    awaited_thread: asyncio.Future[object] | None
    forced: bool

    def stop_unless_compensating(self) -> None: ...
    def wind_down(self) -> None: ...


async def thread_ended(run: RunIdentity, caller: Caller) -> None:
    """Returns once the caller has no thread on any live node."""
    node, pauses = run.node, Backoff(FIRST_PAUSE, LONGEST_PAUSE)
    await node.executor.threads.ended(caller)
    while run.claim["has_threads"] and await node.database.for_engine.run(
        lambda session: thread_runs_elsewhere(session, node.id, caller)
    ):
        await asyncio.sleep(pauses.next())


async def wait_for_earlier_attempt(caller: Caller) -> None:
    """Before a call in a thread or a process. The wait counts against the call's timeout."""
    run = running.get()
    assert run is not None
    if not (run.claim["has_threads"] or run.node.executor.threads.has(caller)):
        return
    if permit := current_step()._permit:
        permit.used = False
    await thread_ended(run, caller)
    if permit:
        await permit.begin_after_wait(current_step().name)


def keeps_place(run: EndingRun) -> bool:
    """Whether it has a thread, and a limit, a recurrence or a unique key keeps other jobs from running beside it."""
    limits, claim = run.handler.limits, run.claim
    limited = limits.concurrency or limits.group_concurrency or limits.slots
    excludes_others = limited or claim["occurrence"] or claim["has_unique_key"]
    return bool(excludes_others and not run.forced and run.node.executor.threads.abandoned_by(run.id))


def waits_for_threads(run: EndingRun) -> bool:
    """Asked before a run is reported. If true, its `wind_down` is called again when that may have changed."""
    threads = run.node.executor.threads
    if not (run.journal.writes and (abandoned := threads.abandoned_by(run.id))):
        return False
    if keeps_place(run):
        if run.awaited_thread is None:
            run.stop_unless_compensating()
        if run.awaited_thread is None or run.awaited_thread.done():
            run.awaited_thread = asyncio.wrap_future(abandoned[0])  # type: ignore[arg-type]
            run.awaited_thread.add_done_callback(lambda _: run.wind_down())
    elif unrecorded := [thread for thread in abandoned if not thread.recorded.done()]:
        keep_run_until(run, asyncio.wrap_future(unrecorded[0].recorded))
    else:
        return False
    threads.record_soon()
    return True
