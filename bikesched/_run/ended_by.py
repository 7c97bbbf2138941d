"""Which steps' failures ended a job. A retry by hand reopens those, and leaves the failures that were handled."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from bikesched._base.errors import JobCancelled, JobFailed, PermanentError, StepFailed, WaitTimeout
from bikesched._base.odd_exceptions import attribute, is_a, members
from bikesched._run.step import RESERVED, Step


class AfterFailures:
    """Tracks which steps a run comes to after a failure, and in which branches (see `Branches.current`)."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[int, int, int]] = {}  # its branch, and the counts of branches and of `_reached`
        self._reached: list[tuple[str, int, BaseException | None]] = []  # its branch, and the exception being handled

    def failed(self, name: str, branch: int, branches: int) -> None:
        self._failures[name] = branch, branches, len(self._reached)

    def reached(self, name: str, branch: int) -> None:
        self._reached.append((name, branch, sys.exception() if branch else None))

    def steps_after(self, failures: list[str], steps: Mapping[str, Step]) -> list[str]:
        """The steps that the handler may have come to because of these failures.

        That leaves out the other branches that were under way already, unless they were handling such a failure.
        """
        ending = set(failures)
        pending = [place for name, place in reversed(self._failures.items()) if name in ending]
        failed_branches: set[int] = set()
        older_branches = sys.maxsize
        names = []
        for index, (name, branch, handling) in enumerate(self._reached):
            while pending and pending[-1][2] <= index:
                failed_branch, branches, _ = pending.pop()
                failed_branches |= {0, failed_branch}
                older_branches = min(older_branches, branches)
            if (
                branch in failed_branches
                or branch > older_branches
                or (handling is not None and ending.intersection(ended_by(handling, steps)))
            ):
                names.append(name)
        return names


def ended_by(exception: BaseException | None, steps: Mapping[str, Step]) -> list[str]:
    """The outermost step failures and timeouts in the exception, through causes, contexts and groups.

    Python links any exception in an `except` block to the one being handled, even a plain bug. If the handler has
    completed a step since that failure, such as charging another card, only a `PermanentError` counts as giving up.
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
