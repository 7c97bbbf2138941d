"""Writing new jobs and events, on the engine's connection or the caller's."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterator, Sequence
from itertools import accumulate
from typing import Any
from uuid import UUID

from bikesched._model.new_jobs import JobBatch, JobOptions, NewEvent, NewJobs
from bikesched._store.batcher import MAX_WEIGHT
from bikesched._store.columns import columns, folded
from bikesched._store.session import Session

MAX_ROWS = 5000  # in one statement, so that each stays short
FIRST_PART = 128  # a list that is longer is serialized part by part, while PostgreSQL stores the part before

# The columns that bikesched_insert_jobs unfolds.
_FOLDS = [
    name in ("name", "queue", "priority", "parent_id", "parent_step", "child_mode") for name in JobOptions._fields
]
_IDEMPOTENCY_KEYS = JobOptions._fields.index("idempotency_key")

# For each new job: None if it was created, else the job that holds its key. None as a whole if all were created.
Holders = Sequence[UUID | None] | None


async def insert_jobs(session: Session, groups: Sequence[JobBatch], history: float | None) -> list[Holders]:
    """Store all of the groups or none of them."""
    jobs = groups[0] if len(groups) == 1 else _joined(groups)
    holders: Holders
    if len(jobs.ids) == len(jobs.options) and _fits_a_statement(session, jobs.payloads):
        holders = await _insert(session, jobs, history)
    else:
        insert = _insert_overlapping if session.shared else _insert_in_turn
        async with session.atomic():
            if session.shared and any(options.unique_key is not None for options in jobs.options):
                await session.call("lock_all_permits")
            holders = await insert(session, _parts(session, jobs), history)
    if holders is None:
        return [None] * len(groups)
    ends = list(accumulate(len(group.ids) for group in groups))
    return [holders[end - len(group.ids) : end] for group, end in zip(groups, ends, strict=True)]


async def insert_events(session: Session, events: Sequence[NewEvent]) -> Sequence[UUID | None]:
    """For each event: None if it was stored, else the one that holds its idempotency key."""
    session.gives_way |= any(event.idempotency_key is not None for event in events)
    holders = await session.value("insert_events", session.shared, *columns(events))
    return holders or [None] * len(events)


def insert_arguments(session: Session, jobs: NewJobs, history: float | None) -> tuple[object, ...]:
    options = _option_columns(jobs.options)
    session.gives_way |= options[_IDEMPOTENCY_KEYS] is not None
    return session.shared, session.resent, history, jobs.ids, jobs.payloads, *options


def _insert(session: Session, jobs: NewJobs, history: float | None) -> Awaitable[Holders]:
    quiet = False  # its default, which PostgreSQL would parse anew for each statement that is not prepared
    return session.value("insert_jobs", *insert_arguments(session, jobs, history), quiet)


async def _insert_in_turn(session: Session, parts: Iterator[NewJobs], history: float | None) -> Holders:
    """For a caller's connection: all payloads are serialized already, and there may be no event loop."""
    holders = [holder for part in parts for holder in await _insert(session, part, history) or [None] * len(part.ids)]
    return holders if any(holders) else None


async def _insert_overlapping(session: Session, parts: Iterator[NewJobs], history: float | None) -> Holders:
    holders: list[UUID | None] = []
    part = next(parts, None)
    while part is not None:
        count, sending = len(part.ids), asyncio.ensure_future(_insert(session, part, history))
        try:
            await asyncio.sleep(0)  # lets the statement be sent before the next part is serialized
            part = next(parts, None)
        except BaseException:
            sending.cancel()
            raise
        holders += await sending or [None] * count
    return holders if any(holders) else None


def _joined(groups: Sequence[JobBatch]) -> NewJobs:
    joined = NewJobs([], [], [])
    for group in groups:
        if len(group.ids) < len(group.options):
            group.prepare()
        joined.options += group.options
        joined.ids += group.ids
        joined.payloads += group.payloads
    return joined


def _fits_a_statement(session: Session, payloads: list[str]) -> bool:
    return len(payloads) == 1 or (
        len(payloads) <= session.batch_size(MAX_ROWS) and sum(map(len, payloads)) <= session.batch_size(4 * MAX_WEIGHT)
    )


def _parts(session: Session, jobs: NewJobs) -> Iterator[NewJobs]:
    start, count = 0, min(len(jobs.ids), MAX_ROWS)
    while start < len(jobs.options):
        if isinstance(jobs, JobBatch):
            jobs.prepare(start + count)
        while not _fits_a_statement(session, jobs.payloads[start : start + count]):
            count //= 2
        part = slice(start, start := start + count)
        yield NewJobs(jobs.options[part], jobs.ids[part], jobs.payloads[part])
        count = min(count * 3 // 2 + 1, MAX_ROWS)  # serializing is about that much faster than storing


def _option_columns(options: list[JobOptions]) -> list[Any]:
    first, count = options[0], len(options)
    if options.count(first) == count:
        pairs = zip(first, _FOLDS, strict=True)
        return [None if value is None else [value] * (1 if folds else count) for value, folds in pairs]
    return [folded(column) if folds else column for column, folds in zip(columns(options), _FOLDS, strict=True)]
