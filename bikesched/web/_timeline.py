"""A job's states, and each attempt of its steps, as rows of bars.

A step takes milliseconds and a wait takes days, so the scale keeps the order of moments and shrinks long gaps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, pairwise

from bikesched import HistoryEntry, JobDetail, JobState, StepAttempt, StepInfo

MAX_ROWS = 200
MAX_ATTEMPTS = 20  # in one row

_WAITS = {"sleep", "event", "any_event", "receive", "poll", "call", "map", "children"}


@dataclass(frozen=True, slots=True)
class Span:
    start: datetime
    end: datetime
    tone: str

    @property
    def seconds(self) -> float:
        return max((self.end - self.start).total_seconds(), 0)


@dataclass(frozen=True, slots=True)
class Row:
    """One step, with a span for each attempt. `step` is None if a retry has removed its record."""

    name: str
    step: StepInfo | None
    tries: int
    attempts: list[StepAttempt]
    spans: list[Span]
    ahead: Span | None


@dataclass(frozen=True, slots=True)
class Timeline:
    """`positions` has each moment's distance from the left, in percent. `now` is None once the job has ended."""

    states: list[Span]
    rows: list[Row]
    left_out: int
    positions: dict[datetime, float]
    now: datetime | None

    @classmethod
    def of(cls, detail: JobDetail, history: list[HistoryEntry], attempts: list[StepAttempt]) -> Timeline:
        job = detail.info
        last = job.ended_at or detail.as_of
        by_step: dict[str, list[StepAttempt]] = {}
        for attempt in attempts:
            if (
                attempt.kind != "defaults"
            ):  # It records a value's defaults for replays, and is not part of the job's work.
                by_step.setdefault(attempt.step, []).append(attempt)
        steps = {step.name: step for step in job.steps}
        rows = [_row(steps.get(name), by_step[name], last, job.state.ended) for name in list(by_step)[-MAX_ROWS:]]
        changes = [(entry.at, entry.state) for entry in history if entry.state and entry.at < last][-MAX_ROWS:]
        states = [Span(start, end, state) for (start, state), (end, _) in pairwise([*changes, (last, job.state)])]
        states = states or [Span(job.created_at, last, job.state)]
        if job.state is JobState.SCHEDULED and job.run_at and job.run_at > last:
            states.append(Span(last, job.run_at, "ahead"))
        spans = [*states, *(span for row in rows for span in row.spans), *(row.ahead for row in rows if row.ahead)]
        moments = sorted({job.created_at, last, *(at for s in spans for at in (s.start, s.end))})
        return cls(states, rows, len(by_step) - len(rows), _positions(moments), None if job.ended_at else last)


def _row(step: StepInfo | None, attempts: list[StepAttempt], last: datetime, ended: bool) -> Row:
    shown = attempts[-MAX_ATTEMPTS:]
    spans = [Span(attempt.started_at, attempt.ended_at or last, _tone(attempt, ended)) for attempt in shown]
    ahead = Span(last, step.wake_at, "ahead") if step and not ended and step.wake_at and step.wake_at > last else None
    tries = max(sum(attempt.ended_at is not None for attempt in attempts), step.attempts if step else 0)
    return Row(shown[0].step, step, tries, shown, spans, ahead)


def _tone(attempt: StepAttempt, job_ended: bool) -> str:
    if attempt.error and attempt.error.type == "CutShort":
        return "cancelled"
    if attempt.ended_at is None:
        return "cancelled" if job_ended else "retrying" if attempt.error else "waiting"
    if attempt.state in ("failed", "timed_out") or (attempt.error and attempt.state != "succeeded"):
        return "failed"
    if attempt.kind in ("compensation", "failure_handler"):
        return "undone"
    return "waited" if attempt.kind in _WAITS else "succeeded"


def _positions(moments: list[datetime]) -> dict[datetime, float]:
    gaps = (math.log1p((end - start).total_seconds() / 0.02) for start, end in pairwise(moments))
    distances = list(accumulate(gaps, initial=0.0))
    return {at: 99 * distance / (distances[-1] or 1) for at, distance in zip(moments, distances, strict=True)}
