"""Checking the filters of `bikesched.admin`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, TypedDict, TypeVar
from uuid import UUID

from bikesched._base import arguments as check
from bikesched._base.arguments import Key
from bikesched._base.errors import InvalidArgument, WrongType
from bikesched._model.info import JobState
from bikesched._model.typed import TypedEvent, TypedJob

T = TypeVar("T")


class FurtherFilters(TypedDict, total=False):
    """Those of `JobFilter` that `Admin.jobs` does not name as parameters."""

    id: UUID | str | Iterable[UUID | str] | None
    parent: UUID | str | None
    search: Key | None
    created_after: datetime | None
    created_before: datetime | None
    error: str | None
    error_group: str | None
    group: Key | None
    recurrence: Key | None
    node: UUID | str | None
    event: UUID | str | None


class JobFilter(FurtherFilters, total=False):
    """The keywords that choose jobs. A job must match all that are given. Text is trimmed; None or blank is not given.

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
        error: Part of the `Type: message` of its latest error, or of a step that is being retried, in any letter case.
        error_group: The `error_group` of one of `admin.failures()`.
        group: The `group` that it was scheduled with.
        recurrence: The id of the recurrence that it is a run of.
        node: The id or name of the node that runs it, or that was running it when it died.
        event: The id of an event that it took.
    """

    state: str | Iterable[str] | None
    name: str | TypedJob[Any, Any] | None
    queue: str | None
    reference: Key | None


def trimmed(value: T) -> T | str | None:
    """Text without the spaces around it, or None if it is blank. Other values stay as they are."""
    return value.strip() or None if isinstance(value, str) else value


def optional(value: object, argument: str, checker: Callable[[object, str], T]) -> T | None:
    """The checked value of an argument that is trimmed, and may be blank or None."""
    return None if (value := trimmed(value)) is None else checker(value, argument)


def name_of(value: object, argument: str) -> str:
    return value.name if isinstance(value, TypedJob | TypedEvent) else check.name_of(value, argument)


def _one_or_many(value: object) -> Iterable[object]:
    return value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def _ids(value: object, argument: str) -> list[UUID]:
    return [check.job_id_of(one, argument) for one in _one_or_many(value)]


def _states(value: object, argument: str) -> list[JobState]:
    states = [trimmed(state) for state in _one_or_many(value)]
    for state in states:
        if state not in list(JobState):
            raise InvalidArgument(f"{argument} must be one of {', '.join(JobState)}, not {str(state)[:50]!r}")
    return [state for state in JobState if state in states]


def _error_group(value: object, argument: str) -> str:
    if not re.fullmatch("[0-9a-f]{16}", group := check.key_of(value, argument).lower()):
        raise InvalidArgument(f"{argument} must be that of one of admin.failures(), which is 16 hex digits")
    return group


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
    "error_group": _error_group,
    "group": check.key_of,
    "recurrence": check.key_of,
    "node": check.key_of,
    "event": check.job_id_of,
}


def checked(filters: Mapping[str, object]) -> dict[str, Any]:
    """The filters that are given, as clean values."""
    if unknown := filters.keys() - _CHECKS.keys():
        raise WrongType(f"{min(unknown)!r} is not a filter. The filters are {', '.join(_CHECKS)}")
    values = {name: optional(value, name, _CHECKS[name]) for name, value in filters.items()}
    return {name: value for name, value in values.items() if value is not None}


def refuse_blanks(filters: Mapping[str, object]) -> None:
    """For an action that nobody confirms, where leaving a filter out would widen what it changes."""
    for name, value in filters.items():
        if value is not None and trimmed(value) is None:
            raise InvalidArgument(f"{name} is blank. To choose jobs regardless of it, leave it out")
