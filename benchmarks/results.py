"""What a race yields. It is saved as JSON, and is all that the table and the chart need."""

import statistics
from dataclasses import dataclass, field

from benchmarks.systems import OURS


@dataclass
class Sample:
    """One measurement, and the number of jobs behind it."""

    value: float
    jobs: int


@dataclass
class Cell:
    """One system on one workload."""

    short: bool
    samples: list[Sample] = field(default_factory=list)
    error: str | None = None

    @property
    def median(self) -> float:
        return statistics.median(sample.value for sample in self.samples)

    @property
    def jobs(self) -> int:
        return statistics.median_low(sample.jobs for sample in self.samples)


@dataclass
class Row:
    """One workload. A system that lacks the feature has no cell."""

    title: str
    unit: str
    goal: float
    cells: dict[str, Cell]

    @property
    def speeds(self) -> dict[str, float]:
        """The systems that completed every round, each with a figure for which higher is better."""
        medians = {name: cell.median for name, cell in self.cells.items() if not cell.error}
        return {name: 1 / median if self.unit == "ms" else median for name, median in medians.items()}

    @property
    def fastest_peer(self) -> str | None:
        speeds = self.speeds
        return max(speeds.keys() - {OURS}, key=speeds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """How many times as fast as the fastest peer bikesched is."""
        speeds, peer = self.speeds, self.fastest_peer
        return speeds[OURS] / speeds[peer] if peer and OURS in speeds else None


@dataclass
class Entrant:
    """A system as it was raced."""

    package: str
    version: str
    tuning: str


@dataclass
class Results:
    """A whole race."""

    machine: str
    rounds: int
    scale: float
    entrants: dict[str, Entrant]
    rows: dict[str, Row]
