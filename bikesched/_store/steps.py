"""Reading and writing the steps of the jobs that a node runs."""

from __future__ import annotations

import asyncio
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

import asyncpg

from bikesched._model.new_jobs import JobBatch, NewEvent
from bikesched._store.batcher import Batcher
from bikesched._store.columns import columns, folded
from bikesched._store.inserts import insert_events, insert_jobs
from bikesched._store.pool import Pool
from bikesched._store.session import Session

# None: stored as it was sent. Otherwise a row of bikesched_record_steps.
Answer = asyncpg.Record | None
Effect = JobBatch | NewEvent


class StepWrite(NamedTuple):
    """In the order of `bikesched_record_steps`."""

    job_id: UUID
    run: int
    name: str
    kind: str
    state: str
    revision: int
    sequence: int
    attempts: int
    result: str | None
    duration: float
    detail: str | None


class StepStore:
    """These never give up: a run waits for the database for as long as it is allowed to go on."""

    def __init__(self, pool: Pool, node_id: UUID, history: float | None, slots: int) -> None:
        self._node_id = node_id
        self._history = history
        # Jobs are claimed for half of the slots at a time. Kept together, they also end in one exchange.
        self._writes = Batcher(pool, self.record, split_from=slots * 3 // 5)
        self._writes_with_effects = Batcher(pool, self._record_with_effects)
        self.loads = Batcher(pool, self._load, width=1)
        self.waves = Batcher(pool, self._record_waves)
        self.progress = Batcher(pool, self._report_progress, width=1)

    def write(self, step: StepWrite, effect: Effect | None = None) -> asyncio.Future[Answer]:
        """An effect, which is children or an event, is stored with the step, and so exactly once."""
        if effect is None:
            return self._writes.submit(step, len(step.result or ""))
        weight = sum(map(len, effect.payloads)) if isinstance(effect, JobBatch) else len(effect.payload)
        return self._writes_with_effects.submit((step, effect), weight)

    async def close(self) -> None:
        for batcher in (self._writes, self._writes_with_effects, self.loads, self.waves, self.progress):
            await batcher.close(0)

    async def record(self, session: Session, steps: Sequence[StepWrite]) -> list[Answer]:
        answers: list[Answer] = [None] * len(steps)
        job_ids, *often_alike, results, durations, details = columns(steps)
        arguments = job_ids, *map(folded, often_alike), results, durations, details
        for row in await session.call("record_steps", self._node_id, *arguments):
            answers[row["n"] - 1] = row
        return answers

    async def _record_with_effects(self, session: Session, items: list[tuple[StepWrite, Effect]]) -> list[Answer]:
        async with session.atomic():
            answers = await self.record(session, [step for step, _ in items])
            effects = [
                effect
                for (_, effect), answer in zip(items, answers, strict=True)
                if answer is None or not (answer["lost"] or answer["repeated"])
            ]
            if children := [effect for effect in effects if isinstance(effect, JobBatch)]:
                await insert_jobs(session, children, self._history)
            if events := [effect for effect in effects if isinstance(effect, NewEvent)]:
                await insert_events(session, events)
        return answers

    async def _load(self, session: Session, job_ids: list[UUID]) -> list[list[asyncpg.Record]]:
        steps = defaultdict(list)
        for row in await session.call("load_steps", job_ids):
            steps[row["job_id"]].append(row)
        return [steps[job_id] for job_id in job_ids]

    async def _record_waves(self, session: Session, waves: list[tuple[UUID, int, int, list[str]]]) -> list[None]:
        await session.call("record_completion_order", self._node_id, json.dumps(waves, default=str, ensure_ascii=False))
        return [None] * len(waves)

    async def _report_progress(self, session: Session, reports: list[tuple[UUID, int, str]]) -> list[None]:
        await session.call("report_progress", self._node_id, *zip(*reports, strict=True))
        return [None] * len(reports)
