"""The overview's three charts, as numbers that a template draws."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from bikesched import Activity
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


def charts_of(activity: list[Activity], period: float) -> list[Chart]:
    def chart(title: str, tone: str, unit: str, values: list[float], label: Callable[[float], str]) -> Chart:
        top = _round_up(max(values))
        bars = [Bar(point.at, 100 * value / top, label(value)) for point, value in zip(activity, values, strict=True)]
        return Chart(title, tone, label(values[-1]), unit, label(top), bars)

    def rate(value: float) -> str:
        return number(round(value)) if value >= 10 else f"{value:.2g}"

    return [
        chart("Throughput", "succeeded", "jobs a minute", [a.succeeded * 60 / period for a in activity], rate),
        chart("Failures", "failed", "attempts a minute", [a.failed * 60 / period for a in activity], rate),
        chart("Queue delay", "running", "from due to start", [a.queue_delay or 0 for a in activity], duration),
    ]


def _round_up(value: float) -> float:
    """A round number for the top of an axis."""
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 5, 8, 10, 20) if step * unit >= value)
