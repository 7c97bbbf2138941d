"""What a scenario found."""

from dataclasses import dataclass, field


@dataclass
class Figure:
    """A measurement, with the bounds that it must meet, if any."""

    value: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def missed(self):
        too_high = self.at_most is not None and self.value > self.at_most
        return too_high or (self.at_least is not None and self.value < self.at_least)

    def __str__(self):
        bounds = {"at most": self.at_most, "at least": self.at_least}
        reach = "".join(f" ({word} {bound:,.10g})" for word, bound in bounds.items() if bound is not None)
        return f"{round(self.value, 3):,}{reach}{'  MISSED' if self.missed else ''}"


@dataclass
class Report:
    """`violations` are broken promises, by kind, and count on any machine. `figures` count only on an idle one."""

    scenario: str
    seconds: float = 0
    jobs: int = 0
    kills_and_stops: int = 0
    violations: dict[str, list[str]] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    samples: list[dict[str, float]] = field(default_factory=list)

    @property
    def lost(self):
        return len(self.violations.get("lost", ()))

    @property
    def doubly_recorded(self):
        return len(self.violations.get("doubly recorded", ()))

    @property
    def passed(self):
        return not self.violations and not any(figure.missed for figure in self.figures.values())

    def violation(self, kind, detail):
        self.violations.setdefault(kind, []).append(detail)

    def measure(self, name, value, **reach):
        self.figures[name] = Figure(value, **reach)

    def worst(self, name, value, **reach):
        """Keep the largest value of a figure that is measured more than once."""
        self.measure(name, max(value, self.figures[name].value) if name in self.figures else value, **reach)

    def __str__(self):
        lines = [
            f"{'ok  ' if self.passed else 'FAIL'} {self.scenario}: {self.jobs:,} jobs, {self.lost} lost, "
            f"{self.doubly_recorded} doubly recorded, {self.kills_and_stops} kills and stops, {self.seconds:.0f} s"
        ]
        lines += [f"{name}: {figure}" for name, figure in self.figures.items()]
        lines += [", ".join(f"{name} {value:.4g}" for name, value in sample.items()) for sample in self.samples]
        lines += [f"{kind.upper()} ({len(found)}): {'; '.join(found[:3])}" for kind, found in self.violations.items()]
        return "\n       ".join(lines)
