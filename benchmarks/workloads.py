"""The workloads, each written once for all systems."""

import asyncio
import itertools
import math
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import systems
from benchmarks.process import Send, started
from benchmarks.results import Sample
from benchmarks.server import settle
from benchmarks.systems.base import Kind, Probe
from benchmarks.trial import BATCH, Trial, WrongResult, call_each

WARM_UP = 5


async def work_off(trial: Trial) -> Sample:
    """Store jobs, then start a worker. The clock starts with the first handler, which leaves out start-up."""
    system = trial.system
    # A part of the groups would leave slots empty.
    cut_short = trial.short and system.kind is not Kind.GROUPED
    stored = await trial.store(seconds=trial.seconds / 2 if cut_short else math.inf)
    await settle(trial.database)
    await system.work()
    await trial.handlers_finished(1)
    await trial.handlers_finished(stored, seconds=trial.seconds if trial.short else math.inf)
    if system.probe.finished < stored:
        ended, done = time.monotonic(), await trial.count(system.succeeded_sql)
    else:
        ended, done = await trial.counted(system.succeeded_sql, stored), stored
    return Sample(done / (ended - system.probe.first_started_at), done)


async def schedule(trial: Trial, *, callers: int = 1, batch: int | None = None) -> Sample:
    """Schedule for a fixed time, with no worker running."""
    system = trial.system
    items = (range(start, start + batch) for start in itertools.count(0, batch)) if batch else itertools.count()
    run = partial(call_each, system.schedule_many if batch else system.schedule, items, callers=callers)
    warm_up = await run(seconds=trial.seconds / 10) * (batch or 1)
    await trial.database.execute("CHECKPOINT")
    began = time.monotonic()
    jobs = await run(seconds=trial.seconds) * (batch or 1)
    elapsed = time.monotonic() - began
    await trial.expect(system.stored_sql, warm_up + jobs)
    return Sample(jobs / elapsed, jobs)


async def resume(trial: Trial) -> Sample:
    """Let every job reach its wait, then time 64 publishers sending each its event, until all have succeeded."""
    system = trial.system
    stored = await trial.store(seconds=trial.seconds / 2 if trial.short else math.inf)
    await settle(trial.database)
    await system.work()
    await trial.counted(system.waiting_sql, stored, every=0.1)
    await trial.expect(system.succeeded_sql, 0)
    await settle(trial.database)
    began = time.monotonic()
    await call_each(system.publish, range(stored), callers=64)
    await trial.handlers_finished(stored)
    return Sample(stored / (await trial.counted(system.succeeded_sql, stored) - began), stored)


async def fan_out(trial: Trial) -> Sample:
    """Time one parent from its scheduling to its success, after a small one has warmed the worker up."""
    system = trial.system
    await system.work()
    await system.schedule(WARM_UP)
    await trial.counted(system.succeeded_sql, WARM_UP + 1)
    await settle(trial.database)
    began = time.monotonic()
    await system.schedule(trial.size)
    await trial.handlers_finished(2)
    ended = await trial.counted(system.succeeded_sql, WARM_UP + trial.size + 2)
    return Sample(trial.size / (ended - began), trial.size)


async def latency_in_this_process(trial: Trial) -> Sample:
    """Time from the call to the handler's first line, on the worker that schedules."""
    starts: asyncio.Queue[float] = asyncio.Queue()
    trial.system.probe.on_plain = starts.put_nowait
    await trial.system.work()
    return await _median_latency(trial, starts.get)


async def latency_to_another_process(trial: Trial) -> Sample:
    """The same across two processes, which share the monotonic clock."""
    with started(_report_starts, trial.name, trial.system.dsn) as worker:
        await worker.receive()
        return await _median_latency(trial, worker.receive)


async def _report_starts(send: Send, name: str, dsn: str) -> None:
    probe = Probe()
    probe.on_plain = send
    system = systems.load(name)(dsn, Kind.PLAIN, probe)
    await system.connect()
    await system.work()
    send("ready")
    while not probe.faults:
        await asyncio.sleep(1)
    raise WrongResult(probe.faults[0])


async def _median_latency(trial: Trial, next_start: Callable[[], Awaitable[float]]) -> Sample:
    await settle(trial.database)
    pauses = random.Random(0)
    latencies = []

    async def time_one(number: int) -> None:
        # The worker falls idle again, and the pause is uneven so as not to keep step with one that polls.
        await asyncio.sleep(pauses.uniform(0.01, 0.02))
        began = time.monotonic()
        await trial.system.schedule(number)
        latencies.append(await asyncio.wait_for(next_start(), 30) - began)

    await call_each(time_one, range(WARM_UP), callers=1)
    jobs = await call_each(time_one, itertools.count(WARM_UP), callers=1, seconds=trial.seconds)
    await trial.counted(trial.system.succeeded_sql, WARM_UP + jobs)
    return Sample(statistics.median(latencies[WARM_UP:]) * 1000, jobs)


@dataclass(frozen=True)
class Workload:
    """A row of the results. bikesched and the `rivals`, its fastest peers, run it in full; other peers run it short."""

    title: str
    run: Callable[[Trial], Awaitable[Sample]]
    goal: float  # times the fastest peer
    rivals: tuple[str, ...]
    kind: Kind = Kind.PLAIN
    needs_bulk: bool = False
    unit: str = "jobs/s"
    size: int = 0  # jobs; 0 where only time counts
    short_size: int | None = None
    seconds: float = 2.5
    short_seconds: float = 1


WORKLOADS = {
    "drain": Workload("Work off stored jobs", work_off, 3, ("pgqueuer",), size=150_000, short_seconds=1.5),
    "schedule": Workload("One caller scheduling", schedule, 2, ("pgqueuer",)),
    "callers": Workload("64 callers scheduling", partial(schedule, callers=64), 10, ("pgqueuer",)),
    "bulk": Workload("Bulk scheduling", partial(schedule, batch=BATCH), 2, ("pgqueuer",), needs_bulk=True),
    "steps": Workload(
        "Jobs of five steps", work_off, 20, (), Kind.STEPS, size=20_000, short_size=1_000, short_seconds=3
    ),
    "resume": Workload("Resume waiting jobs", resume, 10, ("absurd",), Kind.WAITING, size=10_000, short_seconds=2),
    "latency": Workload(
        "Start latency, other process", latency_to_another_process, 1.4, ("pgqueuer", "oban"), unit="ms"
    ),
    "local-latency": Workload(
        "Start latency, same process", latency_in_this_process, 2, ("pgqueuer", "oban"), unit="ms"
    ),
    "fan-out": Workload(
        "Fan-out from one parent", fan_out, 30, ("absurd",), Kind.PARENT, unit="children/s", size=1_000, short_size=200
    ),
    "groups": Workload(
        "Groups of ten, one at a time", work_off, 5, (), Kind.GROUPED, size=100_000, short_size=1_000, short_seconds=3
    ),
}
