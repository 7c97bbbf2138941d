"""Tasks that make one ORM query, beside django-tasks-db and procrastinate. It needs Django 6.

Each system is given its best of several sets of workers, started with its own command. The tasks are stored first. The
rate is that of the middle 80% of them, by the database's own times, which leaves out the start of the processes.
"""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

from benchmarks.contest import Contest, Entry, Setup
from benchmarks.process import CORES, call_in_process, running
from benchmarks.results import Sample
from benchmarks.server import connected, settle
from benchmarks.systems import OURS
from benchmarks.systems.base import fields
from benchmarks.trial import TIMEOUT, WrongResult

ENQUEUED = 2_000  # in each way of enqueueing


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


async def enqueueing_rate(name: str, count: int, atomic: bool, dsn: str) -> Sample:
    os.environ.update(environment(name, dsn))
    return Sample(await asyncio.to_thread(_enqueue, count, atomic), count)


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


async def working_rate(name: str, count: int, processes: int, command: str, dsn: str) -> Sample:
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
    return Sample((last - first) / float((ends[last] - ends[first]).total_seconds()), count)


async def migrate(name: str, dsn: str) -> None:
    subprocess.run(manage(name, dsn, "migrate -v 0"), check=True)


async def migrated(setup: Setup) -> dict[str, str]:
    """The DSN of a migrated database, for each system that takes part."""
    templates = {}
    for name in SYSTEMS:
        if name in setup.systems:
            setup.describe(name, "persistent connections, and only warnings logged", used_for="in Django")
            templates[name] = await setup.template(f"{name} in Django", partial(call_in_process, migrate, name))
    return templates


class Working(Contest):
    async def entries(self, setup: Setup) -> dict[str, Entry]:
        entries = {}
        for name, empty in (await migrated(setup)).items():
            count = setup.scaled(SYSTEMS[name].tasks, at_least=200)
            fill = partial(call_in_process, enqueueing_rate, name, count, False)
            filled = await setup.template(f"{name} with tasks", fill, copy_of=empty)
            for title, (processes, command) in SYSTEMS[name].workers.items():
                measure = partial(call_in_process, working_rate, name, count, processes, command)
                entries[f"{name}, {title}"] = Entry(measure, filled, short=name != OURS)
        return entries


@dataclass(frozen=True)
class Enqueueing(Contest):
    atomic: bool

    async def entries(self, setup: Setup) -> dict[str, Entry]:
        count = setup.scaled(ENQUEUED, at_least=20)
        return {
            name: Entry(partial(call_in_process, enqueueing_rate, name, count, self.atomic), template)
            for name, template in (await migrated(setup)).items()
        }


CONTESTS = {
    "django": Working("Django tasks of one query", unit="tasks/s", goal=5),
    "django-enqueue": Enqueueing("Django enqueueing", atomic=False, unit="tasks/s", goal=1),
    "django-atomic": Enqueueing("Django enqueueing in `atomic()`", atomic=True, unit="tasks/s", goal=1),
}
