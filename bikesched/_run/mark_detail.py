"""What a job stores beside the names in its mark, in the column `mark_detail`."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Literal, TypedDict

from bikesched._run.step import Step


class UnfinishedRun(TypedDict):
    """What a run got done before its handler raised or postponed, or its job was cancelled.

    That does not move the mark, since the same code may take another way next time. Other code must come to these steps
    before it does anything new.
    """

    after: int  # the steps are those whose sequence is above this
    last: int  # and up to this
    code: str  # the handler's fingerprint


class Retried(TypedDict):
    """What a retry by hand has left for the handler to come to, after the mark or beside it."""

    kept: list[str]  # the steps that keep their work or their key, and so must keep their names
    required: list[str]  # those of them that are on the handler's way even if no step fails this time
    reopened: list[str]  # a kept step may be behind any of these
    until: int  # the steps up to this sequence were recorded before the retry


class MarkDetail(TypedDict, total=False):
    # Left out if the job was suspended with every branch at a wait or at its end.
    set_by: Literal["interruption", "retry"]
    unfinished: UnfinishedRun
    retried: Retried
    # The fingerprint of the handler under which the job last ran, if a retry by hand may need it. A crash or a
    # shutdown leaves the short one.
    code: str
    # The steps up to this sequence are from before an error or a retry by hand. A later run may have taken another
    # way, or been interrupted before it came to them.
    optional_until: int


def unfinished_run(
    steps: Iterable[Step], reached: Container[str], incidental: Container[str], marked: Container[str], code: str
) -> UnfinishedRun | None:
    """`incidental` are the steps that were reached because of an error, which the next run may not meet."""
    steps = list(steps)
    succeeded = [step for step in steps if step.state == "succeeded" and step.name in reached]
    last = max((step.sequence for step in succeeded if step.name not in incidental), default=0)
    passed_over = [step for step in steps if step.order is not None and step.name not in reached]
    passed_over += [step for step in steps if step.name in marked or (step.name in incidental and step.order)]
    after = max((step.sequence for step in passed_over if step.sequence <= last), default=0)
    return {"after": after, "last": last, "code": code} if last > after else None
