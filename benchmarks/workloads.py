"""The workloads, each written once for all adapters."""

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from benchmarks import systems
from benchmarks.contest import Contest, Entry, Setup
from benchmarks.conversations import converse, message_latency
from benchmarks.process import call_in_process
from benchmarks.restate_server import running_restate
from benchmarks.results import Sample
from benchmarks.server import connected, settle
from benchmarks.streaming import stream_items, stream_latency
from benchmarks.systems.base import Kind, Probe
from benchmarks.trial import BATCH, Trial, call_each

SECONDS = 1.5
WARM_UP = 5


async def work_off(trial: Trial) -> Sample:
    """Store jobs, then start a worker. The clock starts with the first handler, which leaves out start-up."""
    system = trial.system
    await trial.store()
    await system.work()
    await trial.handlers_finished(trial.size)
    ended = await trial.counted(system.succeeded_sql, trial.size)
    return Sample(trial.size / (ended - system.probe.first_started_at), trial.size)


async def schedule(trial: Trial, *, callers: int = 1, batch: int = 1) -> Sample:
    """Schedule for a fixed time, with no worker running."""
    system = trial.system

    def schedule_batch(start: int) -> Awaitable[None]:
        return system.schedule_many(range(start, start + batch))

    run = partial(call_each, schedule_batch if batch > 1 else system.schedule, itertools.count(0, batch))
    # The first calls go alone, because some systems create a queue's objects on first use.
    warm_up = await run(callers=1, seconds=0.05) + await run(callers=callers, seconds=0.1)
    await trial.database.execute("CHECKPOINT")
    began = time.monotonic()
    calls = await run(callers=callers, seconds=trial.seconds)
    elapsed = time.monotonic() - began
    await trial.expect(system.stored_sql, (warm_up + calls) * batch)
    return Sample(calls * batch / elapsed, calls * batch)


async def resume(trial: Trial) -> Sample:
    """Let every job reach its wait, then time 64 publishers sending each its event, until all have succeeded."""
    system = trial.system
    await trial.store()
    await system.work()
    await trial.counted(system.waiting_sql, trial.size, every=0.1)
    await trial.expect(system.succeeded_sql, 0)
    await settle(trial.database)
    began = time.monotonic()
    await call_each(system.publish, range(trial.size), callers=64)
    await trial.handlers_finished(trial.size)
    ended = await trial.counted(system.succeeded_sql, trial.size)
    return Sample(trial.size / (ended - began), trial.size)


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
    async with trial.other_worker() as worker:
        return await _median_latency(trial, worker.receive)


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
class Workload(Contest):
    """A contest among the adapters. It runs `size` jobs to their end or, if it has no size, goes on for `SECONDS`."""

    run: Callable[[Trial], Awaitable[Sample]]
    kind: Kind = Kind.PLAIN
    needs_bulk: bool = False
    size: int = 0
    short_runs: Mapping[str, float] = field(default_factory=dict)  # the share of it that each slow peer is given

    async def entries(self, setup: Setup) -> dict[str, Entry]:
        entries = {}
        for name, package in systems.PACKAGES.items():
            if name not in setup.systems:
                continue
            adapter = systems.load(name)
            if self.kind in adapter.kinds and (adapter.has_bulk or not self.needs_bulk):
                setup.describe(package, adapter.tuning)
                entries[name] = Entry(
                    partial(self._measure, name, setup.scale * self.short_runs.get(name, 1)),
                    await setup.template(name, partial(call_in_process, _install, name)),
                    short=name in self.short_runs,
                    on_postgres=name != systems.RESTATE,
                )
        return entries

    async def _measure(self, name: str, share: float, dsn: str) -> Sample:
        with running_restate() if name == systems.RESTATE else nullcontext(dsn) as address:
            return await call_in_process(self._run_trial, name, share, dsn, address)

    async def _run_trial(self, name: str, share: float, dsn: str, address: str) -> Sample:
        system = systems.load(name)(address, self.kind, Probe())
        await system.connect()
        async with connected(dsn) as database:
            trial = Trial(name, system, database, max(10, round(self.size * share)), max(0.3, SECONDS * share))
            sample = await self.run(trial)
            trial.check()
        return sample


async def _install(name: str, dsn: str) -> None:
    await systems.load(name)(dsn, Kind.PLAIN, Probe()).install()


WORKLOADS = {
    "drain": Workload(
        "Work off stored jobs",
        work_off,
        goal=4,
        slow_goal=6,
        size=150_000,
        short_runs={"pgqueuer": 0.5, "oban": 0.03, "awa": 0.03, "absurd": 0.01, "dbos": 0.01, "procrastinate": 0.01},
    ),
    "schedule": Workload("One caller scheduling", schedule, short_runs={"dbos": 0.4, "procrastinate": 0.4, "awa": 0.4}),
    "callers": Workload(
        "64 callers scheduling",
        partial(schedule, callers=64),
        goal=12,
        slow_goal=6,
        short_runs={"dbos": 0.4, "procrastinate": 0.4, "awa": 0.4},
    ),
    "bulk": Workload(
        "Bulk scheduling",
        partial(schedule, batch=BATCH),
        goal=2,
        needs_bulk=True,
        short_runs={"oban": 0.4, "procrastinate": 0.4},
    ),
    "steps": Workload(
        "Jobs of five steps",
        work_off,
        goal=30,
        slow_goal=30,
        goal_against="absurd",
        kind=Kind.STEPS,
        size=20_000,
        short_runs={"absurd": 0.05, "dbos": 0.01, "restate": 0.075},
    ),
    "resume": Workload(
        "Resume waiting jobs",
        resume,
        goal=15,
        slow_goal=12,
        kind=Kind.WAITING,
        size=10_000,
        short_runs={"absurd": 0.3, "dbos": 0.025, "restate": 0.3},
    ),
    "latency": Workload(
        "Start latency, other process",
        latency_to_another_process,
        slow_goal=1.7,
        unit="ms",
        short_runs={"absurd": 0.4, "dbos": 0.4, "awa": 0.4},
    ),
    "local-latency": Workload(
        "Start latency, same process",
        latency_in_this_process,
        goal=2,
        unit="ms",
        short_runs={"absurd": 0.4, "awa": 0.4},
    ),
    "fan-out": Workload(
        "Fan-out from one parent",
        fan_out,
        goal=40,
        kind=Kind.PARENT,
        unit="children/s",
        size=1_000,
        short_runs={"dbos": 0.2},
    ),
    "messages": Workload(
        "1,000 conversations",
        converse,
        goal=20,
        goal_against="dbos",
        kind=Kind.CONVERSATION,
        unit="messages/s",
        size=50_000,
        short_runs={"dbos": 0.04, "restate": 0.1},
    ),
    "message-latency": Workload(
        "Message latency, lively job", partial(message_latency, idle=False), goal=1, kind=Kind.CONVERSATION, unit="ms"
    ),
    "idle-message-latency": Workload(
        "Message latency, idle job", partial(message_latency, idle=True), goal=1, kind=Kind.CONVERSATION, unit="ms"
    ),
    "stream": Workload(
        "200 jobs streaming",
        stream_items,
        goal=20,
        kind=Kind.STREAMING,
        unit="items/s",
        size=200_000,
        short_runs={"dbos": 0.04},
    ),
    "stream-latency": Workload("Item latency, other process", stream_latency, goal=1, kind=Kind.STREAMING, unit="ms"),
    "groups": Workload(
        "Groups of ten, one at a time", work_off, goal=5, kind=Kind.GROUPED, size=100_000, short_runs={"dbos": 0.015}
    ),
    "fair": Workload(
        "Ten tenants taking turns", work_off, goal=20, kind=Kind.FAIR, size=100_000, short_runs={"dbos": 0.015}
    ),
}
