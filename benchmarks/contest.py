"""A contest is one row of the results. It has an entry for each system, or for each way of tuning one."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack
from dataclasses import KW_ONLY, dataclass, field
from importlib.metadata import version

from benchmarks.results import Sample
from benchmarks.server import fresh_database


@dataclass(frozen=True)
class Entry:
    """One system in one contest."""

    measure: Callable[[str], Awaitable[Sample]]  # is given the DSN of a fresh database
    template: str | None = None  # the DSN of the database of which that is a copy
    short: bool = False  # a slow peer, which is given less work
    on_postgres: bool = True  # otherwise its flushes cannot be slowed down


@dataclass
class Setup:
    """What the contests of one race share."""

    server: str
    systems: Collection[str]
    scale: float
    stack: AsyncExitStack
    tunings: dict[str, str] = field(default_factory=dict)
    _templates: dict[str, str] = field(default_factory=dict)

    async def template(self, key: str, fill: Callable[[str], Awaitable[object]], *, copy_of: str | None = None) -> str:
        """The DSN of a database that is filled once, and lasts until the race ends."""
        if key not in self._templates:
            self._templates[key] = await self.stack.enter_async_context(fresh_database(self.server, copy_of=copy_of))
            await fill(self._templates[key])
        return self._templates[key]

    def describe(self, package: str, tuning: str, *, used_for: str = "") -> None:
        """Note how a system is tuned, for the list below the table."""
        self.tunings[f"{package} {version(package)} {used_for}".strip()] = tuning

    def scaled(self, size: float, *, at_least: int = 10) -> int:
        return max(round(size * self.scale), at_least)


@dataclass(frozen=True)
class Contest(ABC):
    """Goals are ratios to the peer that `goal_against` names, or else to the fastest."""

    title: str
    _: KW_ONLY
    unit: str = "jobs/s"
    goal: float | None = None
    slow_goal: float | None = None  # with a flush of `SLOW_FLUSH_MS`
    goal_against: str | None = None

    @abstractmethod
    async def entries(self, setup: Setup) -> dict[str, Entry]:
        """The entries of those systems that take part, named "system" or "system, tuning"."""
