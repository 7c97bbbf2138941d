"""Turns the text in a query or a form into arguments of `bikesched.admin`, which checks them further."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from bikesched import InvalidArgument, JobFilter
from bikesched._base.times import parse_duration, parse_time
from bikesched._codec.written_json import load_written


def job_filter(query: Mapping[str, str], *others: str) -> dict[str, Any]:
    """A misspelt filter is refused, since to ignore it would widen what an action applies to."""
    filters: dict[str, Any] = {name: value for name, value in query.items() if name not in others}
    if unknown := filters.keys() - JobFilter.__annotations__:
        raise InvalidArgument(f"{min(unknown)[:50]!r} is not a filter")
    for name in filters.keys() & {"created_after", "created_before"}:
        filters[name] = moment(query, name, past=True)
    if "search" in filters:
        filters["search"] = filters["search"].strip() or None
    return filters


def moment(fields: Mapping[str, str], name: str, *, past: bool) -> datetime | None:
    if not (text := fields.get(name, "").strip()):
        return None
    try:
        return parse_time(text, past=past, shown_in=UTC)
    except InvalidArgument:
        raise InvalidArgument(f"{name} must be a time such as 2030-01-31 14:00, not {text[:50]!r}") from None


def duration(fields: Mapping[str, str], name: str) -> timedelta | None:
    if not (text := fields.get(name, "").strip()):
        return None
    try:
        return parse_duration(text)
    except InvalidArgument:
        raise InvalidArgument(f"{name} must be a duration such as 90s, 15m or 1h30m, not {text[:50]!r}") from None


def whole_number(fields: Mapping[str, str], name: str) -> int | None:
    if not (text := fields.get(name, "").strip()):
        return None
    try:
        return int(text)
    except ValueError:
        raise InvalidArgument(f"{name} must be a whole number, not {text[:50]!r}") from None


def required(fields: Mapping[str, str], name: str) -> str:
    if not fields.get(name):
        raise InvalidArgument(f"{name} is missing")
    return fields[name]


def json_value(fields: Mapping[str, str], name: str, annotation: object = Any) -> object:
    text = fields.get(name, "").removeprefix("\ufeff").rstrip() or "null"
    try:
        return load_written(text, annotation)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name} must be JSON{_syntax_error(text) or f' of the right type: {error}'}") from None


def _syntax_error(text: str) -> str | None:
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        rest = text[error.pos :].partition("\n")[0][:30]
        where = f"line {error.lineno}, column {error.colno} ({f'at {rest}' if rest else 'the end'})"
        advice = (
            "Expecting a value, such as text in double quotes" if error.msg == "Expecting value" and rest else error.msg
        )
        return f", and has a mistake in {where}. {advice.removesuffix(' at').removesuffix(' starting')}."
    except RecursionError:
        return ", and is nested too deeply."
    return None
