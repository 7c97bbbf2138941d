"""Turns the text in a query or a form into arguments of `bikesched.admin`, which checks them further."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from bikesched import InvalidArgument, JobFilter
from bikesched._base import arguments as check
from bikesched._base.times import parse_duration, parse_time
from bikesched._codec.written_json import load_written

RETRY_OPTIONS = ("from_step", "later", "new_keys")


def job_filter(query: Mapping[str, str]) -> dict[str, Any]:
    """A misspelt filter is refused, since to ignore it would widen what an action applies to."""
    filters: dict[str, Any] = dict(query)
    if unknown := filters.keys() - JobFilter.__annotations__:
        raise InvalidArgument(f"{min(unknown)[:50]!r} is not a filter")
    for name in filters.keys() & {"created_after", "created_before"}:
        filters[name] = moment(query, name, past=True)
    if "search" in filters:
        filters["search"] = check.key_of(query["search"], "search")
    if "state" in filters:
        filters["state"] = query["state"].split(",")
    return filters


def retry_options(fields: Mapping[str, str]) -> dict[str, Any]:
    """The options that are given. `new_keys` is a checkbox, which is sent only when it is ticked."""
    return {name: name == "new_keys" or fields[name] for name in RETRY_OPTIONS if name in fields}


def one_of(fields: Mapping[str, str], name: str, choices: Collection[str]) -> str:
    """The first choice is the default."""
    if (choice := fields.get(name, next(iter(choices)))) not in choices:
        raise InvalidArgument(f"{name} must be one of {', '.join(choices)}, not {choice[:50]!r}")
    return choice


def optional(fields: Mapping[str, str], name: str) -> str | None:
    return fields.get(name, "").strip() or None


def moment(fields: Mapping[str, str], name: str, *, past: bool) -> datetime | None:
    if not (text := optional(fields, name)):
        return None
    try:
        return parse_time(text, past=past, shown_in=UTC)
    except InvalidArgument:
        raise InvalidArgument(f"{name} must be a time such as 2030-01-31 14:00, not {text[:50]!r}") from None


def duration(fields: Mapping[str, str], name: str) -> timedelta | None:
    if not (text := optional(fields, name)):
        return None
    try:
        return parse_duration(text)
    except InvalidArgument:
        raise InvalidArgument(f"{name} must be a duration such as 90s, 15m or 1h30m, not {text[:50]!r}") from None


def whole_number(fields: Mapping[str, str], name: str) -> int | None:
    if not (text := optional(fields, name)):
        return None
    try:
        return int(text)
    except ValueError:
        raise InvalidArgument(f"{name} must be a whole number, not {text[:50]!r}") from None


def required(fields: Mapping[str, str], name: str) -> str:
    if not optional(fields, name):
        raise InvalidArgument(f"{name} is missing")
    return fields[name]


def json_value(fields: Mapping[str, str], name: str, annotation: object = Any) -> object:
    text = json_text(fields, name)
    try:
        return load_written(text, annotation)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name} must be JSON that the job or event takes: {error}") from None


def json_text(fields: Mapping[str, str], name: str) -> str:
    """The text, once its syntax is checked. Blank means null."""
    text = fields.get(name, "").removeprefix("\ufeff").rstrip() or "null"
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        rest = text[error.pos :].partition("\n")[0][:30]
        where = f"line {error.lineno}, column {error.colno} ({f'at {rest}' if rest else 'the end'})"
        what = error.msg.removesuffix(" at").removesuffix(" starting")
        what = what.replace("Expecting value", "Expecting a value, such as text in double quotes")
        raise InvalidArgument(f"{name} must be JSON, and has a mistake in {where}. {what}.") from None
    except RecursionError:
        raise InvalidArgument(f"{name} must be JSON that is nested less deeply") from None
    return text
