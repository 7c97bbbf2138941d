"""How many jobs of one name may run, and how fast they may start."""

from __future__ import annotations

from dataclasses import dataclass

from bikesched._base.arguments import Duration, flag, integer, optional_integer, seconds, wrong_type


@dataclass(frozen=True, slots=True)
class Rate:
    """At most `count` in any window of length `per`, across all nodes: attempts of jobs, or costs of steps."""

    count: int
    per: Duration = 1

    def __post_init__(self) -> None:
        integer(self.count, "count")
        seconds(self.per, "per", positive=True)


@dataclass(frozen=True, slots=True)
class Limits:
    concurrency: int | None = None
    group_concurrency: int | None = None
    rate: Rate | None = None
    group_rate: Rate | None = None
    slots: int | None = None
    fair: bool = False  # its groups take turns

    def __post_init__(self) -> None:
        for name in ("concurrency", "group_concurrency", "slots"):
            optional_integer(getattr(self, name), name)
        flag(self.fair, "fair")
        for name in ("rate", "group_rate"):
            if not isinstance(rate := getattr(self, name), Rate | None):
                raise wrong_type(name, "a Rate, such as Rate(100, per=60)", rate)


NO_LIMITS = Limits()
