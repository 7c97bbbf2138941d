"""The three charts of activity, as numbers that a template draws."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime

from bikesched import Activity, Admin
from bikesched.web._fields import one_of
from bikesched.web._templates import duration, number

POINTS = 60
SPANS = {"15m": 900, "1h": 3_600, "6h": 21_600, "24h": 86_400}


@dataclass(frozen=True, slots=True)
class Bar:
    at: datetime
    height: float  # of 100
    label: str


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    tone: str
    latest: str
    unit: str
    top: str
    bars: list[Bar]


@dataclass(frozen=True, slots=True)
class Charts:
    span: str
    seconds: int
    spans: list[str]
    each: list[Chart]

    @classmethod
    async def read(cls, admin: Admin, query: Mapping[str, str], name: str | None = None) -> Charts:
        # A single name is counted by the minute, so its bars cannot be narrower than that.
        spans = [span for span, seconds in SPANS.items() if name is None or seconds >= 60 * POINTS]
        span = one_of(query, "span", spans)
        period = SPANS[span] / POINTS
        activity = await admin.activity(period=period, points=POINTS, name=name)
        return cls(span, SPANS[span], spans, _charts_of(activity, period))


def _charts_of(activity: list[Activity], period: float) -> list[Chart]:
    def chart(title: str, tone: str, unit: str, values: list[float], label: Callable[[float], str]) -> Chart:
        top = _round_up(max(values))
        bars = [Bar(point.at, 100 * value / top, label(value)) for point, value in zip(activity, values, strict=True)]
        return Chart(title, tone, label(values[-1]), unit, label(top), bars)

    def rate(value: float) -> str:
        return number(round(value)) if value >= 10 else f"{value:.2g}"

    failures = [(a.failed + a.failed_steps) * 60 / period for a in activity]
    return [
        chart("Throughput", "succeeded", "jobs a minute", [a.succeeded * 60 / period for a in activity], rate),
        chart("Failures", "failed", "of jobs and steps, a minute", failures, rate),
        chart("Queue delay", "running", "from due to start", [a.queue_delay or 0 for a in activity], duration),
    ]


def _round_up(value: float) -> float:
    """A round number for the top of an axis."""
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 5, 8, 10, 20) if step * unit >= value)
