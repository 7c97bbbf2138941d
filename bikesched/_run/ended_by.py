"""Which steps' failures ended a job. A retry by hand reopens those, and leaves the failures that were handled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from bikesched._base.errors import JobCancelled, JobFailed, PermanentError, StepFailed, WaitTimeout
from bikesched._base.odd_exceptions import attribute, is_a, members
from bikesched._run.step import RESERVED, Step


def ended_by(exception: BaseException | None, steps: Mapping[str, Step]) -> list[str]:
    """The outermost step failures and timeouts in the exception, through causes, contexts and groups.

    A bug in an `except` block has the handled failure as its context too. So if the handler completed a step after a
    failure, such as charging another card, a mere context counts only for a `PermanentError`, which is deliberate.
    """
    done = (
        step.sequence for step in steps.values() if step.state == "succeeded" and not step.name.startswith(RESERVED)
    )
    last_done = max(done, default=0)
    names: list[str] = []
    seen: set[int] = set()
    pending: list[tuple[Any, bool]] = [(exception, True)] if steps else []
    while pending:
        error, deliberate = pending.pop()
        if error is None or id(error) in seen:
            continue
        seen.add(id(error))
        if raised := _steps_that_raised(error, steps):
            names += [step.name for step in raised if deliberate or step.sequence >= last_done]
        elif inner := members(error):
            pending += [(member, deliberate) for member in inner]
        elif (cause := attribute(error, "__cause__")) is not None:
            pending.append((cause, deliberate))
        else:
            pending.append((attribute(error, "__context__"), deliberate and is_a(error, PermanentError)))
    return sorted(set(names))


def _steps_that_raised(error: Any, steps: Mapping[str, Step]) -> list[Step]:
    if type(error) in (StepFailed, WaitTimeout):
        return [step for step in steps.values() if step.name == error.step]
    if type(error) in (JobFailed, JobCancelled):
        return [step for step in steps.values() if step.child_count and f'"{error.job_id}"' in (step.result or "")]
    return []
