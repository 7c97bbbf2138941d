"""Writing new jobs and events, on the engine's connection or the caller's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any
from uuid import UUID

from bikesched._model.drafts import JobOptions, NewEvent, NewJobs
from bikesched._store.batcher import MAX_WEIGHT
from bikesched._store.session import Session

MAX_ROWS = 5000  # in one statement, so that each stays short

# For each new job: None if it was created, else the job that stands for it. None as a whole if all were created.
Holders = Sequence[UUID | None] | None


async def insert_jobs(session: Session, groups: Sequence[NewJobs], history: float | None) -> list[Holders]:
    """Store all of the groups or none of them."""
    jobs = groups[0] if len(groups) == 1 else _joined(groups)
    parts = list(_parts(jobs))
    if len(parts) == 1:
        holders = await _insert(session, jobs, history)
    else:
        async with session.atomic():
            answers = [await _insert(session, part, history) or [None] * len(part.ids) for part in parts]
        holders = list(chain.from_iterable(answers))
    if holders is None:
        return [None] * len(groups)
    ends = list(accumulate(len(group.ids) for group in groups))
    return [holders[end - len(group.ids) : end] for group, end in zip(groups, ends, strict=True)]


async def insert_events(session: Session, events: Sequence[NewEvent]) -> Sequence[UUID | None]:
    """For each event: None if it was stored, else the one that holds its idempotency key."""
    [[holders]] = await session.call("insert_events", session.shared, *_columns(events))
    return holders or [None] * len(events)


async def _insert(session: Session, jobs: NewJobs, history: float | None) -> Holders:
    [answer] = await session.call(
        "insert_jobs", session.shared, session.resent, history, jobs.ids, jobs.payloads, *_option_columns(jobs.options)
    )
    holders: Holders = answer[0]
    return holders


def _joined(groups: Sequence[NewJobs]) -> NewJobs:
    joined = NewJobs([], [], [])
    for group in groups:
        joined.ids += group.ids
        joined.payloads += group.payloads
        joined.options += group.options
    return joined


def _parts(jobs: NewJobs) -> Iterator[NewJobs]:
    start = 0
    while start < len(jobs.ids):
        count = MAX_ROWS
        while count > 1 and sum(map(len, jobs.payloads[start : start + count])) > 4 * MAX_WEIGHT:
            count //= 2
        part = slice(start, start := start + count)
        yield NewJobs(jobs.ids[part], jobs.payloads[part], jobs.options[part])


def _option_columns(options: list[JobOptions]) -> list[Any]:
    if options.count(options[0]) == len(options):
        return [None if value is None else [value] * len(options) for value in options[0]]
    return _columns(options)


def _columns(rows: Sequence[tuple[object, ...]]) -> list[Any]:
    """A column that no row uses is not sent."""
    return [None if column.count(None) == len(rows) else column for column in zip(*rows, strict=True)]
