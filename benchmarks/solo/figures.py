"""A measured figure, and how figures are shown."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    title: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    def goal(self) -> str:
        if self.at_most is not None:
            return f"at most {_short(self.at_most)}" + ("" if self.value <= self.at_most else ", **missed**")
        if self.at_least is not None:
            return f"at least {_short(self.at_least)}" + ("" if self.value >= self.at_least else ", **missed**")
        return ""


Measurement = Callable[[str, float], Awaitable[list[Figure]]]


def table(name: str, figures: list[Figure]) -> str:
    rows = [f"| {figure.title} | {_short(figure.value)} {figure.unit} | {figure.goal()} |" for figure in figures]
    return "\n".join([f"| `{name}` | Measured | Goal |", "|---|--:|---|", *rows])


def _short(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if abs(value) < 1e6 else f"{value:,.0f}"
