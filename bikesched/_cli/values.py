"""Durations and times as people type them."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

import typer

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = re.compile(r"(\d{1,12}(?:\.\d+)?) *(ms|[smhdw]|$) *")


def duration(text: str) -> timedelta:
    if (length := _duration(text)) is None:
        raise typer.BadParameter(f"{text!r} is not a duration, such as 90, 90s, 15m, 1h30m or 7d")
    return length


def future(text: str) -> datetime:
    return _moment(text, 1)


def past(text: str) -> datetime:
    return _moment(text, -1)


def split(lists: list[str] | None) -> list[str] | None:
    """An option may be repeated, or have commas."""
    return [name.strip() for names in lists for name in names.split(",")] if lists else None


def duration_option(summary: str) -> Any:
    return typer.Option(parser=duration, metavar="DURATION", help=summary)


def _duration(text: str) -> timedelta | None:
    text = text.strip()
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or (len(parts) > 1 and not all(unit for _, unit in parts)):
        return None
    seconds = sum(float(amount) * _UNITS[unit or "s"] for amount, unit in parts)
    if seconds > 1000 * 365 * 86400:
        raise typer.BadParameter(f"{text!r} is more than 1,000 years")
    return timedelta(seconds=seconds)


def _moment(text: str, direction: int) -> datetime:
    """An ISO 8601 time, or a duration from now. That needs its unit, since 20270131 is a date too."""
    if not text.strip().isdigit() and (length := _duration(text)) is not None:
        return datetime.now(UTC) + direction * length
    try:
        moment = datetime.fromisoformat(re.sub(" *UTC$", "Z", text.strip().upper()))
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is neither a time such as 2027-01-31T09:00Z, nor a duration such as 15m"
        ) from None
    if moment.tzinfo is None:
        raise typer.BadParameter(f"{text!r} has no time zone: write {moment.isoformat()}Z, or an offset such as +01:00")
    return moment
