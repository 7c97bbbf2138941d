"""How a run ended, and what an exception means for its job or step."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

from bikesched._base.errors import ErrorInfo, PermanentError, StepFailed, WaitTimeout
from bikesched._base.odd_exceptions import attribute, is_a, leaves
from bikesched._model.observations import RunOutcome
from bikesched._model.retry import Retry

E = TypeVar("E", bound=BaseException)


@dataclass(slots=True)
class Outcome:
    """The fields are those that `bikesched_finish` reads, and the live exception for observers."""

    kind: RunOutcome
    result: str | None = None
    error: ErrorInfo | None = None
    exception: BaseException | None = None
    delay: float | None = None
    at: datetime | None = None
    awaiting: list[str] | None = None
    reason: str | None = None
    final_state: str | None = None
    missing_key: str | None = None  # the id of the key for lack of which the job is released
    unstarted: bool = False  # that was found before its handler was called


def permanent(error: E) -> E:
    """Mark an error that every replay would raise again, so that no attempt is spent on it."""
    error.__dict__["_permanent"] = True
    return error


def judge(exception: BaseException, retry: Retry, attempt: int, attempts: int) -> Outcome:
    """`failed` if that was the last attempt or the exception rules out another, and otherwise `retrying`."""
    raised = leaves(exception)
    final = (PermanentError, StepFailed, WaitTimeout, *retry.give_up_on)
    decisive = [leaf for leaf in raised if is_a(leaf, final) or "_permanent" in attribute(leaf, "__dict__")]
    error = ErrorInfo.of(decisive[0] if decisive else raised[0] if len(raised) == 1 else exception)
    if decisive or attempt >= attempts:
        return Outcome("failed", error=error, exception=exception)
    return Outcome("retrying", error=error, exception=exception, delay=retry.pause_after(attempt))
