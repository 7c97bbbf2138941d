"""Reporting runs: their outcomes to the database, and their starts and ends to observers, the log and the tallies."""

from __future__ import annotations

import logging
from collections.abc import Collection
from uuid import UUID

from bikesched._base.errors import ErrorInfo
from bikesched._codec.concealing import MISUSES
from bikesched._model.observations import RunEnded, RunOutcome, RunStarted
from bikesched._run.ended_by import ended_by
from bikesched._run.node_context import NodeContext
from bikesched._run.outcome import Outcome
from bikesched._run.run import Run
from bikesched._store.dispatch import Outcomes

logger = logging.getLogger("bikesched")


class Reports:
    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._texts = context.builder.codecs.texts

    def describe(self, runs: list[Run]) -> Outcomes:
        outcomes = Outcomes()
        for run in runs:
            outcome = run.outcome
            assert outcome is not None
            outcomes.names.add(run.handler.job.name)
            if outcome.kind == "succeeded":
                outcomes.succeeded.append(run.id)
                outcomes.runs.append(run.number)
                outcomes.results.append(outcome.result)
            else:
                outcomes.others.append(self._describe_other(run, outcome))
        return outcomes

    def _describe_other(self, run: Run, outcome: Outcome) -> dict[str, object]:
        failures: list[str] = []
        fields: dict[str, object] = {
            "id": str(run.id), "run": run.number, "kind": outcome.kind, "unwinding": run.claim["fate"] is not None,
            "delay": outcome.delay, "at": outcome.at, "awaiting": outcome.awaiting,
            "reason": self._texts.conceal_reason(outcome.reason), "final_state": outcome.final_state,
            "unstarted": run.started is None or outcome.unstarted,
            "has_failure_handler": self._context.failure_handler(run.handler.job.name) is not None,
            "cut_short": run.cut_short or None,
        }  # fmt: skip
        if outcome.kind == "restarted":
            fields["payload"] = outcome.result
        if outcome.kind == "failed":
            steps, after = run.journal.steps, run.journal.after_failures
            fields["ended_by"] = failures = ended_by(outcome.exception, steps)
            fields["after_failure"] = after.steps_after(failures, steps) if after else []
        if (error := outcome.error) is not None:
            fields["error"] = self._texts.conceal_error(
                error, _misused(run, error) if error.type in MISUSES else failures
            )
        fields |= run.next_mark()
        if isinstance(divergence := fields.get("divergence"), str):
            fields["divergence"] = self._texts.conceal_divergence(divergence)
        return {key: value for key, value in fields.items() if value is not None}

    def started(self, runs: list[Run]) -> None:
        tallies = self._context.tallies
        for run in runs:
            tally = tallies[run.handler.job.name]
            tally.started += 1
            tally.queue_delay += run.claim["queue_delay"]
        if observers := self._context.observers:
            for run in runs:
                name, claim = run.handler.job.name, run.claim
                observers.tell(RunStarted(run.id, name, run.queue, claim["attempt"], claim["queue_delay"]))

    def ended(self, runs: list[Run], lost: Collection[UUID], overruled: Collection[UUID], resent: bool) -> None:
        tallies, observers = self._context.tallies, self._context.observers
        for run in runs:
            outcome = run.outcome
            assert outcome is not None
            kind: RunOutcome = "cancelled" if overruled and run.id in overruled else outcome.kind
            # A resent outcome other than a success looks lost if the first try stored it, so do not report that.
            if lost and run.id in lost and (not resent or kind == "succeeded"):
                kind = "lost"
            exception, tally = None, tallies[run.handler.job.name]
            tally.ended += 1
            if run.started is not None:
                tally.add_run_time(run.took)
            if kind == "succeeded":
                tally.succeeded += 1
            elif kind in ("retrying", "failed"):
                tally.failed += 1
                exception = outcome.exception
                run.log_failure(outcome, f"attempt {run.claim['attempt']}")
            elif kind == "held":
                exception = outcome.exception
                logger.warning(
                    "job %s (%s): %s", run.id, run.handler.job.name, self._texts.logged_divergence(str(exception))
                )
            elif kind == "lost":
                logger.warning(
                    "job %s (%s) is no longer this node's; its run does not count", run.id, run.handler.job.name
                )
            if observers:
                name, attempt = run.handler.job.name, run.claim["attempt"]
                observers.tell(RunEnded(run.id, name, run.queue, attempt, kind, run.took, exception))


def _misused(run: Run, error: ErrorInfo) -> list[str]:
    """The steps that failed with this very error, which bikesched_is_same_misuse cannot tell from concealed texts."""
    failed = (
        (step.name, step.error_info) for step in run.journal.steps.values() if step.state == "failed" and step.error
    )
    return [name for name, own in failed if own.type == error.type and own.message in error.message]
