"""What a race yields. It is saved as JSON, and is all that the table and the chart need."""

import statistics
from dataclasses import dataclass, field

from benchmarks.systems import OURS

SLOW_FLUSH_MS = 2
CLOSE = 2  # an entry is close if the fastest on its side is at most so many times as fast


def system_of(entry: str) -> str:
    """An entry's name is that of its system, and after a comma that of its tuning if it has several."""
    return entry.partition(",")[0]


@dataclass
class Sample:
    """One measurement, and the number of jobs behind it."""

    value: float
    jobs: int


@dataclass
class Cell:
    """One entry's samples, one for each round from the first until it dropped out."""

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
    """One workload at one flush time. A system that lacks the feature has no cell."""

    title: str
    unit: str
    flush_ms: float  # added to each flush of the WAL
    goal: float | None
    goal_against: str | None
    cells: dict[str, Cell]

    @property
    def ours(self) -> list[str]:
        """bikesched's entries that have figures, the fastest first."""
        return [name for name in self._ranking() if system_of(name) == OURS]

    @property
    def peers(self) -> list[str]:
        """The other entries that have figures, the fastest first."""
        return [name for name in self._ranking() if system_of(name) != OURS]

    def close_entries(self) -> set[str]:
        """The entries that may decide a ratio, and so are worth another round."""
        close = {
            name
            for side in (self.ours, self.peers)
            for name in side
            if self._median_speed(name) * CLOSE >= self._median_speed(side[0])
        }
        return close | {name for name in self.peers if name == self.goal_against}

    def ratios(self, against: str | None = None) -> list[float]:
        """For each round, how many times as fast bikesched was as that peer, or else as the round's fastest."""
        peers = [name for name in self.peers if against in (None, name)]
        return [ours / theirs for ours, theirs in zip(self._best(self.ours), self._best(peers), strict=False)]

    def _best(self, names: list[str]) -> list[float]:
        """The highest speed among these entries, in each round."""
        series = [self.cells[name].samples for name in names]
        return [
            max(self._speed(samples[index].value) for samples in series if index < len(samples))
            for index in range(max(map(len, series), default=0))
        ]

    def _ranking(self) -> list[str]:
        measured = [name for name, cell in self.cells.items() if cell.samples and not cell.error]
        return sorted(measured, key=self._median_speed, reverse=True)

    def _median_speed(self, name: str) -> float:
        return self._speed(self.cells[name].median)

    def _speed(self, value: float) -> float:
        return 1 / value if self.unit == "ms" else value


@dataclass
class Results:
    """A whole race."""

    machine: str
    scale: float
    tunings: dict[str, str]
    rows: list[Row]

    @property
    def flushes(self) -> list[float]:
        """The flush times that were raced. Each is a column."""
        return sorted({row.flush_ms for row in self.rows})

    def by_title(self) -> dict[str, dict[float, Row]]:
        """Each workload's rows, by their flush time."""
        workloads: dict[str, dict[float, Row]] = {}
        for row in self.rows:
            workloads.setdefault(row.title, {})[row.flush_ms] = row
        return workloads

    def updated(self, later: "Results") -> "Results":
        """Both races as one. Where both have a row, the later one's counts."""
        if (self.machine, self.scale) != (later.machine, later.scale):
            raise SystemExit("Races on different machines or at different scales cannot share a table.")
        rows = {(row.title, row.flush_ms): row for row in self.rows + later.rows}
        return Results(self.machine, self.scale, self.tunings | later.tunings, list(rows.values()))
