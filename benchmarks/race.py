"""Runs the rounds. Systems take turns, so that a slow minute on the machine does not fall on one of them."""

import os
import platform
import re
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks import systems
from benchmarks.process import ProcessFailed, call_in_process
from benchmarks.results import Cell, Entrant, Results, Row, Sample
from benchmarks.server import connected, describe_server, fresh_database
from benchmarks.systems.base import Kind, Probe
from benchmarks.trial import Trial
from benchmarks.workloads import SECONDS, WORKLOADS, Workload


@dataclass
class Installed:
    """A system whose schema is in the database at `dsn`, which is copied for each measurement."""

    dsn: str
    entrant: Entrant
    kinds: frozenset[Kind]
    has_bulk: bool

    def can_run(self, workload: Workload) -> bool:
        return workload.kind in self.kinds and (self.has_bulk or not workload.needs_bulk)


async def race(server: str, workloads: list[str], names: list[str], rounds: int, scale: float) -> Results:
    """Measure each system on each workload that it can run."""
    machine = f"{describe_machine()}, {await describe_server(server)}"
    async with AsyncExitStack() as stack:
        installed = {}
        for name in names:
            dsn = await stack.enter_async_context(fresh_database(server))
            installed[name] = await call_in_process(_install, name, dsn)
        rows = {key: _empty_row(WORKLOADS[key], installed) for key in workloads}
        for number in range(1, rounds + 1):
            for key, row in rows.items():
                for name, cell in list(row.cells.items())[:: 1 if number % 2 else -1]:
                    began = time.monotonic()
                    try:
                        async with fresh_database(server, copy_of=installed[name].dsn) as dsn:
                            sample = await call_in_process(_measure, key, name, dsn, scale)
                        cell.samples.append(sample)
                        outcome = f"{sample.value:,.1f} {row.unit} on {sample.jobs:,} jobs"
                    except ProcessFailed as error:
                        cell.error = outcome = str(error)
                    took = time.monotonic() - began
                    print(f"round {number}, {key}, {name}: {outcome} ({took:.1f} s)", file=sys.stderr)
    return Results(machine, rounds, scale, {name: system.entrant for name, system in installed.items()}, rows)


def describe_machine() -> str:
    """Name the hardware and the interpreter."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), {memory:.0f} GB, {platform.system()}, "
        f"Python {platform.python_version()}, uvloop {version('uvloop')}"
    )


def _empty_row(workload: Workload, installed: dict[str, Installed]) -> Row:
    cells = {
        name: Cell(short=name in workload.short_runs) for name, system in installed.items() if system.can_run(workload)
    }
    return Row(workload.title, workload.unit, workload.goal, cells)


async def _install(name: str, dsn: str) -> Installed:
    adapter, package = systems.load(name), systems.PACKAGES[name]
    await adapter(dsn, Kind.PLAIN, Probe()).install()
    return Installed(dsn, Entrant(package, version(package), adapter.tuning), adapter.kinds, adapter.has_bulk)


async def _measure(key: str, name: str, dsn: str, scale: float) -> Sample:
    workload = WORKLOADS[key]
    share = scale * workload.short_runs.get(name, 1)
    system = systems.load(name)(dsn, workload.kind, Probe())
    await system.connect()
    async with connected(dsn) as database:
        trial = Trial(name, system, database, max(10, round(workload.size * share)), max(0.3, SECONDS * share))
        sample = await workload.run(trial)
        trial.check()
    return sample
