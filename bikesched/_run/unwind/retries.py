"""The retry policy of compensations and failure handlers."""

from __future__ import annotations

from dataclasses import replace

from bikesched._model.retry import Retry
from bikesched._run.protocols import StepContext

LEAST_ATTEMPTS = 3  # work that must not be retried may still need several tries to undo or report


def with_least_attempts(run: StepContext, retry: Retry | None = None) -> Retry:
    retry = retry or replace(run.handler.job.retry, attempts=run.max_attempts)
    return replace(retry, attempts=max(retry.attempts, LEAST_ATTEMPTS))
