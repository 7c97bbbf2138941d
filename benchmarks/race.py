"""Runs the rounds. Systems take turns, so that a slow minute on the machine does not fall on one of them."""

import os
import platform
import re
import sys
import time
from collections.abc import AsyncIterator
from importlib.metadata import version
from pathlib import Path

from benchmarks.contest import Contest, Entry, Setup
from benchmarks.process import ProcessFailed
from benchmarks.results import SLOW_FLUSH_MS, Cell, Results, Row
from benchmarks.server import describe_server, fresh_database, slow_down_flushes


async def race(
    setup: Setup, contests: list[Contest], flushes: list[float], rounds: int, *, close_only: bool
) -> AsyncIterator[Results]:
    """Measure each contest's entries at each flush time. Yield the results so far whenever a row has had its turn."""
    results = Results(f"{describe_machine()}, {await describe_server(setup.server)}", setup.scale, setup.tunings, [])
    lineup = []
    for contest in contests:
        entries = await contest.entries(setup)
        for flush in flushes:
            cells = {name: Cell(entry.short) for name, entry in entries.items() if entry.on_postgres or not flush}
            goal = {0.0: contest.goal, SLOW_FLUSH_MS: contest.slow_goal}.get(flush)
            if cells:
                lineup.append((Row(contest.title, contest.unit, flush, goal, contest.goal_against, cells), entries))
    if not lineup:
        raise SystemExit("None of these systems can run any of these workloads.")
    for number in range(1, rounds + 1):
        for row, entries in lineup:
            names = [name for name, cell in row.cells.items() if len(cell.samples) == number - 1 and not cell.error]
            if close_only and number == 2:
                names = [name for name in names if name in row.close_entries()]
            for name in names[:: 1 if number % 2 else -1]:
                began = time.monotonic()
                outcome = await _measure(setup.server, entries[name], row, row.cells[name])
                what = f"round {number}, flush +{row.flush_ms:g} ms, {row.title}, {name}"
                print(f"{what}: {outcome} ({time.monotonic() - began:.1f} s)", file=sys.stderr)
            if number == 1:
                results.rows.append(row)
            yield results


async def _measure(server: str, entry: Entry, row: Row, cell: Cell) -> str:
    """Add a sample or an error to the cell, and describe it."""
    try:
        async with fresh_database(server, copy_of=entry.template) as dsn:
            if row.flush_ms:
                await slow_down_flushes(dsn, row.flush_ms / 1000)
            sample = await entry.measure(dsn)
    except ProcessFailed as error:
        cell.error = str(error)
        return cell.error
    cell.samples.append(sample)
    return f"{sample.value:,.1f} {row.unit} on {sample.jobs:,} jobs"


def describe_machine() -> str:
    """Name the hardware and the interpreter."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), {memory:.0f} GB, {platform.system()}, "
        f"Python {platform.python_version()}, uvloop {version('uvloop')}"
    )
