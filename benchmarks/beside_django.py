"""Tasks that make one ORM query, beside django-tasks-db and procrastinate. It needs Django 6.

Each system is given its best of several sets of workers, started with its own command. The tasks are stored first. The
rate is that of the middle 80% of them, by the database's own times, which leaves out the start of the processes.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

from benchmarks.beside import main, running
from benchmarks.process import call_in_process
from benchmarks.race import describe_machine
from benchmarks.server import connected, describe_server, fresh_database, settle
from benchmarks.solo.figures import Figure, table
from benchmarks.systems import OURS
from benchmarks.systems.base import fields
from benchmarks.trial import TIMEOUT, WrongResult

CORES = os.cpu_count() or 1
ENQUEUED = 2_000  # in each way of enqueueing
WAYS = {"Enqueueing, a commit each": False, "Enqueueing, each in `atomic()`": True}
WORKING = "Tasks of one ORM query"
GOALS = {WORKING: 5} | dict.fromkeys(WAYS, 1)


@dataclass(frozen=True)
class System:
    tasks: int  # about four seconds of work
    workers: dict[str, tuple[int, str]]  # how many processes, and their command
    live_sql: str  # has a row while a task has not ended
    ends_sql: str  # when each task that succeeded did


SYSTEMS = {
    OURS: System(
        12_000,
        {
            f"{processes} x {threads} threads": (processes, f"bikesched worker --threads {threads}")
            for processes, threads in ((1, 20), (CORES, 20), (CORES, 4))
        },
        "SELECT FROM bikesched_jobs WHERE state IN ('scheduled', 'running')",
        "SELECT ended_at FROM bikesched_jobs WHERE state = 'succeeded'",
    ),
    "django-tasks-db": System(
        1_500,
        {f"{n * CORES} processes": (n * CORES, "db_worker --no-startup-delay --no-reload -v 0") for n in (1, 2, 4)},
        "SELECT FROM django_tasks_database_dbtaskresult WHERE status IN ('READY', 'RUNNING')",
        "SELECT finished_at FROM django_tasks_database_dbtaskresult WHERE status = 'SUCCESSFUL'",
    ),
    "procrastinate": System(
        2_000,
        {
            f"{processes} x {concurrency} at once": (processes, f"procrastinate worker --concurrency {concurrency}")
            for processes, concurrency in ((1, 20), (CORES, 20), (CORES, 4))
        },
        "SELECT FROM procrastinate_jobs WHERE status IN ('todo', 'doing')",
        "SELECT at FROM procrastinate_events WHERE type = 'succeeded'",
    ),
}


def environment(name: str, dsn: str) -> dict[str, str]:
    return {"DJANGO_SETTINGS_MODULE": "benchmarks.django_site.settings", "BENCH_SYSTEM": name, "BENCH_DSN": dsn}


def manage(name: str, dsn: str, command: str) -> list[str]:
    """The DSN may have a password, so it goes to the process through our environment."""
    os.environ.update(environment(name, dsn))
    return [sys.executable, "-m", "django", *command.split()]


async def enqueueing_rate(name: str, dsn: str, count: int, atomic: bool) -> float:
    os.environ.update(environment(name, dsn))
    return await asyncio.to_thread(_enqueue, count, atomic)


def _enqueue(count: int, atomic: bool) -> float:
    import django
    from django.db import connection, transaction

    django.setup()
    from benchmarks.django_site.tasks import enqueue

    began = 0.0
    for number in range(count):
        with transaction.atomic() if atomic else nullcontext():
            enqueue(**fields(number))
        began = began or time.monotonic()  # the first call connects
    rate = (count - 1) / (time.monotonic() - began)
    connection.close()
    return rate


async def working_rate(name: str, dsn: str, count: int, processes: int, command: str) -> float:
    system = SYSTEMS[name]
    async with connected(dsn) as database, asyncio.timeout(TIMEOUT):
        await settle(database)
        with ExitStack() as stack:
            workers = [stack.enter_context(running(manage(name, dsn, command))) for _ in range(processes)]
            while await database.fetchval(f"SELECT EXISTS ({system.live_sql})"):
                if any(worker.poll() is not None for worker in workers):
                    raise WrongResult(f"a worker of {name} has exited")
                await asyncio.sleep(0.25)
        ends = sorted(end for (end,) in await database.fetch(system.ends_sql))
    if len(ends) != count:
        raise WrongResult(f"{len(ends)} instead of {count} tasks of {name} have succeeded")
    first, last = count // 10, count - count // 10 - 1
    return (last - first) / float((ends[last] - ends[first]).total_seconds())


async def measure(server: str, name: str, scale: float) -> dict[tuple[str, str], float]:
    """One round of one system, by workload and entrant."""
    system, rates = SYSTEMS[name], {}
    async with fresh_database(server) as migrated:
        subprocess.run(manage(name, migrated, "migrate -v 0"), check=True)
        for way, atomic in WAYS.items():
            async with fresh_database(server, copy_of=migrated) as dsn:
                rates[way, name] = await call_in_process(
                    enqueueing_rate, name, dsn, max(round(ENQUEUED * scale), 20), atomic
                )
        await call_in_process(enqueueing_rate, name, migrated, count := max(round(system.tasks * scale), 200), False)
        for title, (processes, command) in system.workers.items():
            async with fresh_database(server, copy_of=migrated) as dsn:
                rates[WORKING, f"{name}, {title}"] = await working_rate(name, dsn, count, processes, command)
    return rates


async def compare(server: str, rounds: int, scale: float) -> str:
    samples: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name in SYSTEMS:
            for key, rate in (await measure(server, name, scale)).items():
                samples[key].append(rate)
    figures = []
    for workload, goal in GOALS.items():
        medians = {who: statistics.median(rates) for (what, who), rates in samples.items() if what == workload}
        ours, theirs = (
            max(rate for who, rate in medians.items() if who.startswith(OURS) == us) for us in (True, False)
        )
        figures += [Figure(f"{workload}: {who}", rate, "tasks/s") for who, rate in medians.items()]
        figures.append(Figure("Our best over the peers' best", ours / theirs, "x", at_least=goal))
    return f"{describe_machine()}, {await describe_server(server)}\n\n{table('django', figures)}"


if __name__ == "__main__":
    main("beside_django", __doc__, compare)
