"""What a node has done with the jobs of each name. The event loop counts, and the heartbeat's thread reports."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from math import log2

_COUNTS = ("started", "succeeded", "failed", "failed_steps", "queue_delay")
_SHORTEST_RUN = 1e-5  # seconds, so that a run of no time has a logarithm


@dataclass(slots=True)
class Tally:
    """Counts since the node started. They only rise, so that the two threads need no lock."""

    started: int = 0
    ended: int = field(default=0, compare=False)  # for the count of busy slots, and not reported by name
    succeeded: int = 0
    failed: int = 0
    failed_steps: int = 0
    queue_delay: float = 0
    run_times: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))

    def add_run_time(self, seconds: float) -> None:
        """Each bin is a fourth of a doubling wide, as bikesched_run_times reads them."""
        self.run_times[round(4 * log2(seconds + _SHORTEST_RUN))] += 1

    def since(self, earlier: Tally) -> dict[str, object]:
        """The difference, as columns of bikesched_name_activity."""
        bins = {n: more for n, count in self.run_times.items() if (more := count - earlier.run_times.get(n, 0))}
        return {name: getattr(self, name) - getattr(earlier, name) for name in _COUNTS} | {"run_times": bins}


class Tallies(dict[str, Tally]):
    """By job name."""

    def __missing__(self, name: str) -> Tally:
        return self.setdefault(name, Tally())

    def snapshot(self) -> Tallies:
        """Each dict is copied in one call, as the event loop may add to it during a loop over it."""
        return Tallies({name: replace(tally, run_times=tally.run_times.copy()) for name, tally in self.copy().items()})

    def total(self) -> Tally:
        """The counts of all names together, without their run times."""
        total = Tally()
        for tally in self.copy().values():
            for name in ("ended", *_COUNTS):
                setattr(total, name, getattr(total, name) + getattr(tally, name))
        return total

    def since(self, earlier: Tallies) -> list[dict[str, object]]:
        return [{"name": name, **tally.since(earlier[name])} for name, tally in self.items() if tally != earlier[name]]
