"""The check before a deploy: which live jobs would be held or fail under this application's handlers."""

from __future__ import annotations

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from uuid import UUID

from bikesched._app.bikesched import Bikesched
from bikesched._app.internal import lifecycle_of, node_of
from bikesched._model.admin import ACTS_ON
from bikesched._model.observations import Observers
from bikesched._node.node import Node
from bikesched._run.check import CheckRun, LoadedSteps
from bikesched._store.admin import AdminStore
from bikesched._store.marks import ReplayableJob, replayable_jobs
from bikesched._store.steps import load_steps

FOUND_AT_ONCE = 5_000
REPLAYED_AT_ONCE = 250
MOST_CAUSES = 100  # for each handler, since an error's text may differ for every job
OTHER_CAUSES = "other causes"

_NUMBERS_AND_IDS = re.compile(r"[0-9a-f]*[0-9][-0-9a-f]*")


@dataclass(slots=True)
class Problem:
    """Jobs of one handler whose causes differ only in numbers and ids. `cause` is that of the job `example_id`."""

    name: str
    cause: str
    example_id: UUID
    count: int = 0


@dataclass(slots=True)
class CheckReport:
    checked: int = 0
    _problems: dict[str, dict[str, Problem]] = field(default_factory=dict)

    @property
    def problems(self) -> list[Problem]:
        found = (problem for of_handler in self._problems.values() for problem in of_handler.values())
        return sorted(found, key=lambda problem: (problem.name, -problem.count))

    def add(self, name: str, job_id: UUID, cause: str) -> None:
        known, group = self._problems.setdefault(name, {}), _NUMBERS_AND_IDS.sub("#", cause)
        if group not in known and len(known) >= MOST_CAUSES:
            group = cause = OTHER_CAUSES
        known.setdefault(group, Problem(name, cause, job_id)).count += 1


async def check_live_jobs(
    bikesched: Bikesched, sample: int | None, on_progress: Callable[[CheckReport], None]
) -> CheckReport:
    """Replay live jobs on a started instance that does not work. A `sample` is shared among the handlers."""
    node, report = node_of(bikesched), CheckReport()
    batch_size = (
        min(REPLAYED_AT_ONCE, sample // max(len(node.context.handlers), 1) or 1) if sample else REPLAYED_AT_ONCE
    )
    sources = deque((name, _batches(node, name, batch_size)) for name in node.context.handlers)
    async with (lifecycle_of(bikesched).config.resources or nullcontext)() as resources:
        while sources and report.checked != sample:
            name, batches = source = sources.popleft()
            if (jobs := await anext(batches, None)) is None:
                continue
            sources.append(source)
            jobs = jobs if sample is None else jobs[: sample - report.checked]
            for run in await _replay(node, resources, name, jobs):
                if (cause := run.problem) is not None:
                    report.add(name, run.id, cause)
                run.let_go()
            report.checked += len(jobs)
            on_progress(report)
    return report


async def _batches(node: Node, name: str, size: int) -> AsyncIterator[list[ReplayableJob]]:
    store, cursor = AdminStore(node.store), None
    filters = {"name": name, "state": ACTS_ON["cancel"], "created_before": await store.now()}
    while True:
        ids, cursor = await store.find_ids(filters, FOUND_AT_ONCE, cursor)
        for start in range(0, len(ids), size):
            if jobs := await node.store.report(partial(replayable_jobs, ids=ids[start : start + size])):
                yield jobs
        if cursor is None:
            return


async def _replay(node: Node, resources: object, name: str, jobs: list[ReplayableJob]) -> list[CheckRun]:
    ids = [job["id"] for job in jobs]
    steps = LoadedSteps(dict(zip(ids, await node.store.report(partial(load_steps, job_ids=ids)), strict=True)))
    context = replace(node.context, steps=steps, resources=resources, observers=Observers())
    runs = [CheckRun(context, name, job) for job in jobs]
    await asyncio.gather(*(run.start() for run in runs))
    return runs
