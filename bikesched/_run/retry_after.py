"""What `RetryAfter` makes of a failed attempt."""

from __future__ import annotations

import logging
from dataclasses import replace

from bikesched._base.errors import ErrorInfo
from bikesched._base.odd_exceptions import is_a, leaves
from bikesched._model.shared_limits import RetryAfter
from bikesched._run.outcome import Outcome
from bikesched._run.permit import keep_run_until
from bikesched._run.protocols import WaitContext
from bikesched._run.step import Step
from bikesched._store.limits import count_retry_after

logger = logging.getLogger("bikesched")


def retry_afters(exception: BaseException | None) -> list[RetryAfter]:
    """The exception if it is a `RetryAfter`, or those among the members of an exception group."""
    return [leaf for leaf in leaves(exception) if is_a(leaf, RetryAfter)] if exception is not None else []  # type: ignore[misc]


async def heed_retry_after(run: WaitContext, verdict: Outcome, step: Step | None = None) -> Outcome:
    """Replaces the verdict on a step's attempt, or else on the handler's, if it raised `RetryAfter`.

    The verdict is then `postponed` and a step's attempt is taken back, unless `RetryAfter` has been raised again and
    again for a day. The pauses are sent before anything is awaited, so that they are stored no later than the
    attempt's places are freed.
    """
    if not (raised := retry_afters(verdict.exception)):
        return verdict
    node = run.node
    for each in raised:
        if each.pause is not None:
            node.limits.close(each.pause)
            keep_run_until(run, node.limits.store.pause(each.pause, each.after))
    assert verdict.exception is not None
    if len(raised) < len(leaves(verdict.exception)):  # something else went wrong too
        return verdict
    if step is None:
        counted = "", run.claim["attempt"], sum(each.settled for each in run.journal.steps.values()), False
    else:
        # A poll's attempts start anew after each check that does not raise.
        counted = step.name, step.attempts, 0, step.kind == "poll" and step.error is None
    delay, uses_attempt = 0.0, False
    for after in {each.after for each in raised}:
        seconds, uses_attempt = await node.database.for_engine.run(
            lambda session, after=after: count_retry_after(session, run.id, *counted, after)  # type: ignore[misc]
        )
        delay = max(delay, seconds)
    if uses_attempt:
        return verdict if verdict.delay is None else replace(verdict, delay=max(verdict.delay, delay))
    subject = "" if step is None else f", step {step.name!r},"
    logger.info("job %s (%s)%s is tried again in %.3g s", run.id, run.handler.job.name, subject, delay)
    if step is not None:
        step.attempts -= 1
    return Outcome("postponed", error=ErrorInfo.of(raised[0]), delay=delay)
