"""Checking the filters and page cursors of `bikesched.admin`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict
from uuid import UUID

from bikesched._base import arguments as check
from bikesched._base.arguments import Key
from bikesched._base.errors import InvalidArgument, WrongType
from bikesched._model.info import JobState
from bikesched._model.typed import TypedEvent, TypedJob
from bikesched._store.admin import Cursor

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


class FurtherFilters(TypedDict, total=False):
    """Those of `JobFilter` that `Admin.jobs` does not name as parameters."""

    id: UUID | str | Iterable[UUID | str] | None
    parent: UUID | str | None
    search: Key | None
    created_after: datetime | None
    created_before: datetime | None
    error: str | None
    error_group: str | None


class JobFilter(FurtherFilters, total=False):
    """The keywords that choose jobs. A job must match all that are given; None means not given.

    Attributes:
        id: One id or several.
        state: One state or several.
        name: The job's name.
        queue: The job's queue.
        reference: The `reference` that it was scheduled with, or inherited.
        parent: The id of the job whose children are meant.
        search: Its id, its reference or its idempotency key.
        created_after: Created at or after this time.
        created_before: Created before this time.
        error: Part of its latest error's `Type: message`, in any letter case.
        error_group: The `error_group` of one of `admin.failures()`.
    """

    state: str | Iterable[str] | None
    name: str | TypedJob[Any, Any] | None
    queue: str | None
    reference: Key | None


def name_of(value: object, argument: str) -> str:
    return value.name if isinstance(value, TypedJob | TypedEvent) else check.name_of(value, argument)


def _one_or_many(value: object) -> Iterable[object]:
    return value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def _ids(value: object, argument: str) -> list[UUID]:
    return [check.job_id_of(one, argument) for one in _one_or_many(value)]


def _states(value: object, argument: str) -> list[JobState]:
    states = list(_one_or_many(value))
    for state in states:
        if state not in list(JobState):
            raise InvalidArgument(f"{argument} must be one of {', '.join(JobState)}, not {str(state)[:50]!r}")
    return [state for state in JobState if state in states]


_CHECKS: Mapping[str, Callable[[object, str], object]] = {
    "id": _ids,
    "state": _states,
    "name": name_of,
    "queue": check.name_of,
    "reference": check.key_of,
    "parent": check.job_id_of,
    "search": check.key_of,
    "created_after": check.aware,
    "created_before": check.aware,
    "error": check.key_of,
    "error_group": check.key_of,
}


def checked(filters: Mapping[str, object]) -> dict[str, Any]:
    """The filters that are given, as clean values."""
    if unknown := filters.keys() - _CHECKS.keys():
        raise WrongType(f"{min(unknown)!r} is not a filter. The filters are {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](value, name) for name, value in filters.items() if value is not None}


def format_cursor(cursor: Cursor) -> str:
    return f"{(cursor.time - _EPOCH) // _MICROSECOND}-{cursor.id.hex}"


def parse_cursor(cursor: object) -> Cursor | None:
    if cursor is None:
        return None
    if not isinstance(cursor, str):
        raise check.wrong_type("after", "the `next` cursor of a page", cursor)
    if not (parts := re.fullmatch(r"([0-9]{1,17})-([0-9a-f]{32})", cursor.strip())):
        raise InvalidArgument(f"after must be the `next` cursor of a page, not {cursor[:60]!r}")
    return Cursor(_EPOCH + int(parts[1]) * _MICROSECOND, UUID(parts[2]))
