"""One adapter for each system. Each is imported only in the processes that measure it."""

from importlib import import_module

from benchmarks.systems.base import System

OURS = "bikesched"
RESTATE = "restate"
PACKAGES = {
    OURS: "bikesched",
    "pgqueuer": "pgqueuer",
    "oban": "oban",
    "absurd": "absurd-sdk",
    "dbos": "dbos",
    "procrastinate": "procrastinate",
    "awa": "awa-pg",
    RESTATE: "restate-sdk",
}


def load(name: str) -> type[System]:
    """Import a system's adapter."""
    adapter: type[System] = import_module(f"{__name__}.{name}").Adapter
    return adapter
