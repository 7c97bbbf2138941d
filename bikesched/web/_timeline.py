"""A job's states and steps as rows of bars.

A step takes milliseconds and a wait takes days, so the scale keeps the order of moments and shrinks long gaps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, pairwise

from bikesched import HistoryEntry, JobDetail, JobState, StepInfo

MAX_ROWS = 200

_WAITS = {"sleep", "event", "any_event", "poll", "call", "map", "children"}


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
    step: StepInfo
    past: Span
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
    def of(cls, detail: JobDetail, history: list[HistoryEntry]) -> Timeline:
        job = detail.info
        last = job.ended_at or detail.as_of
        steps = sorted(job.steps, key=lambda step: step.started_at)[-MAX_ROWS:]
        rows = [_row(step, last, job.state.ended) for step in steps]
        changes = [(entry.at, entry.state) for entry in history if entry.state and entry.at < last][-MAX_ROWS:]
        states = [Span(start, end, state) for (start, state), (end, _) in pairwise([*changes, (last, job.state)])]
        states = states or [Span(job.created_at, last, job.state)]
        if job.state is JobState.SCHEDULED and job.run_at and job.run_at > last:
            states.append(Span(last, job.run_at, "ahead"))
        spans = [*states, *(row.past for row in rows), *(row.ahead for row in rows if row.ahead)]
        moments = sorted({job.created_at, last, *(at for s in spans for at in (s.start, s.end))})
        return cls(states, rows, len(job.steps) - len(rows), _positions(moments), None if job.ended_at else last)


def _row(step: StepInfo, last: datetime, ended: bool) -> Row:
    if step.state in ("failed", "timed_out"):
        tone = "failed"
    elif step.ended_at is None:
        tone = "cancelled" if ended else "retrying" if step.error else "waiting"
    elif step.kind in ("compensation", "failure_handler"):
        tone = "undone"
    else:
        tone = "waited" if step.kind in _WAITS else "succeeded"
    ahead = Span(last, step.wake_at, "ahead") if not ended and step.wake_at and step.wake_at > last else None
    return Row(step, Span(step.started_at, step.ended_at or last, tone), ahead)


def _positions(moments: list[datetime]) -> dict[datetime, float]:
    gaps = (math.log1p((end - start).total_seconds() / 0.02) for start, end in pairwise(moments))
    distances = list(accumulate(gaps, initial=0.0))
    return {at: 99 * distance / (distances[-1] or 1) for at, distance in zip(moments, distances, strict=True)}
