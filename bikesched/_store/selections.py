"""Storing the jobs that an action is confirmed for, and reading them back."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Mapping
from datetime import datetime
from typing import TypedDict, cast
from uuid import UUID

from bikesched._codec.concealing import Concealer
from bikesched._model.admin import Action
from bikesched._model.audit import ErrorCount, Selection
from bikesched._model.info import JobState
from bikesched._store.admin import Filters, filter_json, to_json
from bikesched._store.jobs import JobStore, job_info


class SelectionPart(TypedDict):
    part: int
    at: datetime
    action: Action
    filter: str  # as it was given, in JSON. Only in the head
    job_ids: list[UUID]  # in all parts but the head


async def select_jobs(
    store: JobStore,
    selection_id: UUID,
    action: Action,
    filters: Filters,
    given: Filters,
    compensate: bool,
    retry: Mapping[str, object],
) -> Selection:
    """If that id is stored already, its jobs stay as they are."""
    arguments = selection_id, action, filter_json(filters), to_json(given), compensate, to_json(retry)
    [row] = await store.report(lambda session: session.call("select", *arguments))
    counts, texts = json.loads(row["states"]), store.codecs.texts
    return Selection(
        id=selection_id,
        action=action,
        states={state: counts[state] for state in JobState if state in counts},
        needed_by_parents=row["left_out"] if action == "delete" else 0,
        refused=row["left_out"] if action == "retry" else 0,
        messages=tuple(_error_count(texts, **cause) for cause in json.loads(row["messages"])),
        examples=tuple(job_info(text, texts) for text in row["examples"]),
    )


def _error_count(texts: Concealer, message: str, count: int, other_message: str | None) -> ErrorCount:
    message, other = texts.reveal_line(message), other_message and texts.reveal_line(other_message)
    return ErrorCount(message, count, None if other == message else other)


async def selection_head(store: JobStore, selection_id: UUID) -> SelectionPart | None:
    return await _part_after(store, selection_id, -1)


async def selected_ids(store: JobStore, selection_id: UUID) -> AsyncIterator[list[UUID]]:
    """Oldest first, a part at a time."""
    number = 0
    while part := await _part_after(store, selection_id, number):
        number = part["part"]
        yield part["job_ids"]


async def _part_after(store: JobStore, selection_id: UUID, number: int) -> SelectionPart | None:
    rows = await store.run(lambda session: session.call("selection_part", selection_id, number))
    return cast(SelectionPart, rows[0]) if rows else None
