"""Reading and writing the steps of the jobs that a node runs."""

from __future__ import annotations

import asyncio
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, TypedDict, cast
from uuid import UUID

from bikesched._base.budget import SIZE_CLASSES, size_class
from bikesched._base.tasks import spawn
from bikesched._model.info import StepKind, StepState
from bikesched._model.mailboxes import NewMessage
from bikesched._model.new_jobs import JobBatch, NewEvent
from bikesched._store.batcher import SKIPPED, Batcher, Skipped
from bikesched._store.columns import columns, folded
from bikesched._store.database import Database
from bikesched._store.inserts import insert_events, insert_jobs
from bikesched._store.large_steps import SharedResults, StepMemory
from bikesched._store.mailboxes import insert_messages
from bikesched._store.session import Session
from bikesched._store.streams import Chunk, Emitted, store_chunks, store_emitted

Effect = JobBatch | Emitted | NewEvent | NewMessage

_MAY_SHARE = ("event", "any_event", "call", "map", "children")  # the kinds whose result may be stored elsewhere


class StepWrite(NamedTuple):
    """One revision of a step. The fields are in the order of the arguments of `bikesched_record_steps`."""

    job_id: UUID
    run: int
    name: str
    kind: StepKind
    state: StepState
    revision: int
    sequence: int
    attempts: int
    result: str | None
    duration: float
    detail: str | None


class _StepColumns(TypedDict):
    state: StepState
    attempts: int
    result: str | None
    error: str | None
    label: str | None
    overdue: bool | None
    shared_bytes: int | None  # the size of a result that is stored elsewhere


class StoredStep(_StepColumns):
    """A row of `bikesched_load_steps`."""

    name: str
    kind: StepKind
    revision: int
    sequence: int
    generation: int
    compensable: bool | None
    child_count: int | None
    wave: int | None
    marked: bool | None  # None if the job has no stored mark
    after_mark: bool  # recorded by a run that then crashed or was handed back
    changes_accepted: bool | None  # of the job
    mark_detail: str | None  # of the job
    unknown_calls: str | None
    own_fallback_key: bool | None


class WrittenStep(_StepColumns):
    """A row of `bikesched_record_steps`: the step as it stands after a write."""

    lost: bool  # the job no longer belongs to this run, and nothing was written
    repeated: bool  # this revision was stored already
    cancelled: bool  # the job has been asked to cancel
    emptied: bool | None  # it is a receive, and has taken the last message of its mailbox


WriteResult = WrittenStep | None  # None: the step was stored as it was sent


def was_stored(result: WriteResult) -> bool:
    """Whether this very write took effect."""
    return result is None or not (result["lost"] or result["repeated"])


class SucceededChild(TypedDict):
    """A row of `bikesched_succeeded_children`."""

    id: UUID
    child_position: int


class ChildNotUndone(TypedDict):
    """A row of `bikesched_children_not_undone`."""

    id: UUID
    step: str


async def load_steps(session: Session, job_ids: list[UUID]) -> list[list[StoredStep]]:
    """The steps of all of these jobs. Those of a job with large ones take statements of their own."""
    shared, loaded = SharedResults([lambda operation: operation(session)] * len(SIZE_CLASSES)), []
    for job_id, steps in zip(job_ids, await _load_small(session, job_ids), strict=True):
        rows = steps if isinstance(steps, list) else (await _load_large(session, [job_id]))[0]
        loaded.append(await _filled(shared, job_id, rows))
    return loaded


async def _load_small(session: Session, job_ids: list[UUID]) -> list[list[StoredStep] | int]:
    """Gives only their size for a job whose steps are large."""
    steps, sizes = defaultdict(list), {}
    for row in await session.call("load_steps", job_ids, True):
        if row["name"] is None:
            sizes[row["job_id"]] = row["job_bytes"]
        else:
            steps[row["job_id"]].append(cast("StoredStep", row))
    return [sizes.get(job_id) or steps[job_id] for job_id in job_ids]


async def _load_large(session: Session, job_ids: list[UUID]) -> list[list[StoredStep]]:
    steps = defaultdict(list)
    for row in await session.call("load_steps", job_ids, False):
        steps[row["job_id"]].append(cast("StoredStep", row))
    return [steps[job_id] for job_id in job_ids]


async def _filled(shared: SharedResults, job_id: UUID, steps: list[StoredStep]) -> list[StoredStep]:
    return [cast("StoredStep", await shared.filled(job_id, step)) if step["shared_bytes"] else step for step in steps]


class StepStore:
    """Batches the calls of a node's runs. They have no deadline: in an outage, a run waits until it is stopped."""

    def __init__(self, database: Database, node_id: UUID, history: float | None, slots: int) -> None:
        self._pool = pool = database.for_engine
        self._node_id = node_id
        self._history = history
        self.loop = asyncio.get_running_loop()
        self.on_emitted: Callable[[Iterable[UUID]], None] = lambda _: None  # gets the jobs whose streams have changed
        self.memory = StepMemory()
        by_size = [*(pool for _ in SIZE_CLASSES[:-1]), database.for_large_values]
        self._shared = SharedResults([share.run for share in by_size])
        # Jobs are claimed for half of the slots at a time. Keeping their writes in one batch lets them finish in one.
        self._writes: Batcher[StepWrite, WriteResult] = Batcher(
            pool, self.record, split_from=slots * 3 // 5, brief=True
        )
        self._writes_with_effects: Batcher[tuple[StepWrite, Effect], WriteResult] = Batcher(
            pool, self._record_with_effects
        )
        self._loads: Batcher[UUID, list[StoredStep] | int] = Batcher(pool, _load_small, width=1)
        self._large_loads: list[Batcher[UUID, list[StoredStep]]] = [
            Batcher(share, _load_large, width=1) for share in by_size
        ]
        self._orders: Batcher[tuple[UUID, int, int, list[str]], None] = Batcher(pool, self._record_orders)
        self._progress: Batcher[tuple[UUID, int, str], None] = Batcher(pool, self._report_progress, width=1)
        self._chunks: Batcher[list[Chunk], bool] = Batcher(pool, self._store_chunks)
        self._checks = Batcher(pool, self._compensates, width=1)

    @property
    def working_since(self) -> float:
        """When the oldest routine write or read began. Large reads and writes with effects may rightly take long."""
        return min(self._writes.working_since, self._loads.working_since)

    def while_locked(self, context: Callable[[UUID], AbstractAsyncContextManager[object]]) -> None:
        """Enter that context for a job for as long as a lock blocks one of its writes, or it waits for memory."""
        self.memory.while_waiting = context
        self._writes.while_blocked = lambda step: context(step.job_id)
        self._writes_with_effects.while_blocked = lambda item: context(item[0].job_id)
        self._chunks.while_blocked = lambda chunks: context(chunks[0].job_id)
        self._orders.while_blocked = lambda order: context(order[0])
        self._progress.while_blocked = lambda report: context(report[0])

    def until_unlocked(self, job_id: UUID, run: int) -> asyncio.Future[None]:
        """Resolves once no other transaction has the job locked."""
        return self.record_completion_order(job_id, run, 0, [])

    def write(self, step: StepWrite, effect: Effect | None = None) -> asyncio.Future[WriteResult]:
        """An effect, which is children or an event, is stored with the step, and so exactly once."""
        weight = len(step.result or "") + len(step.detail or "")
        if effect is None:
            written = self._writes.submit(step, weight)
        elif isinstance(effect, Emitted):
            written = spawn(self._write_after_items(step, effect, weight))
        else:
            weight += sum(map(len, effect.payloads)) if isinstance(effect, JobBatch) else len(effect.payload)
            written = self._writes_with_effects.submit((step, effect), weight)
        if step.state == "waiting" and step.kind in _MAY_SHARE:
            return spawn(self._with_shared_result(step.job_id, written))
        return written

    def emit(self, chunks: list[Chunk], weight: int) -> asyncio.Future[bool]:
        """Store one run's chunks. False if the run has lost its job."""
        return self._chunks.submit(chunks, weight)

    async def _write_after_items(self, step: StepWrite, effect: Emitted, weight: int) -> WriteResult:
        await effect.items_stored()
        answer = await self._writes_with_effects.submit((step, effect), weight + effect.weight)
        self.on_emitted([step.job_id])
        return answer

    async def _store_chunks(self, session: Session, writes: list[list[Chunk]]) -> list[bool | Skipped]:
        answers = await store_chunks(session, writes, self._node_id)
        self.on_emitted(write[0].job_id for write in writes)
        return answers

    async def _with_shared_result(self, job_id: UUID, written: Awaitable[WriteResult]) -> WriteResult:
        if (answer := await written) is None or answer["lost"] or not (size := answer["shared_bytes"]):
            return answer
        if self.memory.try_to_add(job_id, size):
            return cast("WrittenStep", await self._shared.filled(job_id, answer))
        # Act as if the wait were settled a moment later. The run suspends, and its replay waits for memory.
        return cast("WrittenStep", {**dict(answer.items()), "state": "waiting", "result": None, "label": None})

    async def load(self, job_id: UUID) -> list[StoredStep]:
        """The job's steps, in the order in which they were settled."""
        if isinstance(steps_or_size := await self._loads.submit(job_id), list):
            return steps_or_size
        size = steps_or_size
        await self.memory.reserve(job_id, size)
        steps = await _filled(self._shared, job_id, await self._large_loads[size_class(size)].submit(job_id, size))
        await self.memory.pace(size)
        return steps

    def record_completion_order(self, job_id: UUID, run: int, number: int, names: list[str]) -> asyncio.Future[None]:
        return self._orders.submit((job_id, run, number, names))

    def report_progress(self, job_id: UUID, run: int, progress: str) -> asyncio.Future[None]:
        return self._progress.submit((job_id, run, progress))

    def compensates(self, job_id: UUID) -> asyncio.Future[bool]:
        """False once the job has been cancelled with `compensate=False`, or deleted."""
        return self._checks.submit(job_id)

    async def succeeded_children(self, job_id: UUID, step: str) -> list[SucceededChild]:
        rows = await self._pool.run(lambda session: session.call("succeeded_children", job_id, step))
        return cast("list[SucceededChild]", rows)

    async def results(self, job_ids: list[UUID]) -> dict[UUID, str | None]:
        """The results of as many of the first jobs as make 8 MB, and of at least one. None for a deleted job."""
        rows = await self._pool.run(lambda session: session.call("first_results", job_ids))
        return {row["id"]: row["result"] for row in rows}

    async def children_not_undone(self, job_id: UUID) -> list[ChildNotUndone]:
        rows = await self._pool.run(lambda session: session.call("children_not_undone", job_id))
        return cast("list[ChildNotUndone]", rows)

    async def close(self) -> None:
        batchers: list[Batcher[Any, Any]] = [
            self._writes,
            self._writes_with_effects,
            self._loads,
            *self._large_loads,
            self._orders,
            self._progress,
            self._chunks,
            self._checks,
        ]
        for batcher in batchers:
            await batcher.close(0)

    async def record(self, session: Session, steps: Sequence[StepWrite]) -> list[WriteResult | Skipped]:
        answers: list[WriteResult | Skipped] = [None] * len(steps)
        job_ids, *often_alike, results, durations, details = columns(steps)
        arguments = job_ids, *map(folded, often_alike), results, durations, details
        for row in await session.call("record_steps", self._node_id, *arguments):
            answers[row["n"] - 1] = SKIPPED if row["skipped"] else cast("WrittenStep", row)
        return answers

    async def _record_with_effects(
        self, session: Session, items: list[tuple[StepWrite, Effect]]
    ) -> list[WriteResult | Skipped]:
        async with session.atomic():
            answers = await self.record(session, [step for step, _ in items])
            effects = [
                effect
                for (_, effect), answer in zip(items, answers, strict=True)
                if answer is not SKIPPED and was_stored(answer)
            ]
            if children := [effect for effect in effects if isinstance(effect, JobBatch)]:
                await insert_jobs(session, children, self._history)
            if events := [effect for effect in effects if isinstance(effect, NewEvent)]:
                await insert_events(session, events)
            if messages := [effect for effect in effects if isinstance(effect, NewMessage)]:
                for message, sent in zip(
                    messages, await insert_messages(session, messages, self._history), strict=True
                ):
                    if sent is not None and sent.id is None:
                        raise message.refusal()
            await store_emitted(session, [effect for effect in effects if isinstance(effect, Emitted)])
        return answers

    async def _compensates(self, session: Session, job_ids: list[UUID]) -> list[bool]:
        compensating = {row["id"] for row in await session.call("compensating", job_ids)}
        return [job_id in compensating for job_id in job_ids]

    async def _record_orders(
        self, session: Session, orders: list[tuple[UUID, int, int, list[str]]]
    ) -> list[Skipped | None]:
        skipped = await session.value(
            "record_completion_order", self._node_id, json.dumps(orders, default=str, ensure_ascii=False)
        )
        return [SKIPPED if order[0] in skipped else None for order in orders]

    async def _report_progress(self, session: Session, reports: list[tuple[UUID, int, str]]) -> list[Skipped | None]:
        skipped = await session.value("report_progress", self._node_id, *zip(*reports, strict=True))
        return [SKIPPED if report[0] in skipped else None for report in reports]
