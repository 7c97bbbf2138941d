"""Durations and times as people type them into a command or a form."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta, tzinfo

from bikesched._base.arguments import MAX_SECONDS
from bikesched._base.errors import InvalidArgument

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_AMOUNT_AND_UNIT = re.compile(r"(\d{1,12}(?:\.\d+)?) *(ms|[smhdw]|$) *")


def parse_duration(text: str) -> timedelta:
    """A number of seconds, or amounts with units, such as "1h30m"."""
    if (duration := _duration_or_none(text)) is None:
        raise InvalidArgument(f"{text!r} is not a duration, such as 90, 90s, 15m, 1h30m or 7d")
    return duration


def parse_time(text: str, *, past: bool, shown_in: tzinfo | None = None) -> datetime:
    """An ISO 8601 time, or a duration counted from now: backwards, if `past`.

    A time needs its offset, unless the reader is shown all times in one zone, `shown_in`.
    """
    # Here a duration needs its unit, since 20270131 is also a date.
    if not text.strip().isdigit() and (duration := _duration_or_none(text)) is not None:
        return datetime.now(UTC) + (-duration if past else duration)
    try:
        moment = datetime.fromisoformat(re.sub(" *UTC$", "Z", text.strip().upper()))
    except ValueError:
        raise InvalidArgument(
            f"{text!r} is neither a time such as 2027-01-31T09:00Z, nor a duration such as 15m"
        ) from None
    if (zone := moment.tzinfo or shown_in) is None:
        raise InvalidArgument(f"{text!r} has no time zone. Write it as in 2027-01-31T09:00Z or 2027-01-31T09:00+01:00")
    return moment.replace(tzinfo=zone)


def _duration_or_none(text: str) -> timedelta | None:
    text = text.strip()
    parts = _AMOUNT_AND_UNIT.findall(text)
    if not parts or _AMOUNT_AND_UNIT.sub("", text) or (len(parts) > 1 and not all(unit for _, unit in parts)):
        return None
    seconds = sum(float(amount) * _UNITS[unit or "s"] for amount, unit in parts)
    if seconds > MAX_SECONDS:
        raise InvalidArgument(f"{text!r} is more than 1,000 years")
    return timedelta(seconds=seconds)
