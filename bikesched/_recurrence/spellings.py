"""Normalizes the ordinary ways to write a time of day and weekdays."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import time

from bikesched._base.errors import InvalidArgument, WrongType

WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIME = re.compile(r"(\d\d?)(?::(\d\d)(?::(\d\d))?)?\s*([ap]m)?")


def time_of_day(at: object) -> time:
    """From a `time`, "03:00", "3:00", "03:00:30" or "3pm"."""
    if isinstance(at, time):
        if at.microsecond:
            raise InvalidArgument(f"at must be a whole second, not {at}")
        return time(at.hour, at.minute, at.second)
    if not isinstance(at, str):
        raise WrongType(f"at must be a time of day, such as '03:00', or a datetime.time, not {type(at).__name__}")
    if match := _TIME.fullmatch(at.strip().lower()):
        hour, minute, second = (int(part or 0) for part in match.groups()[:3])
        with suppress(ValueError):
            if match[4] and 1 <= hour <= 12:
                return time(hour % 12 + (12 if match[4] == "pm" else 0), minute, second)
            if match[2] and not match[4]:
                return time(hour, minute, second)
    raise InvalidArgument(f"at must be a time of day from '00:00' to '23:59:59', not {at!r:.100}")


def weekdays(days: object) -> tuple[str, ...]:
    """From ["mon", "Thursday"], "mon, thu" or "MON-FRI", in the week's order."""
    terms = [days] if isinstance(days, str) or not isinstance(days, Iterable) else list(days)
    chosen: set[int] = set()
    for term in terms:
        if not isinstance(term, str):
            # Python counts from Monday and cron from Sunday, so a number could mean either.
            raise WrongType(f"days must be names, such as ['mon', 'thu'], not {term!r:.100}")
        for span in re.sub(r"\s*-\s*", "-", term).replace(",", " ").split():
            start, dash, end = span.partition("-")
            first, last = _weekday(start), _weekday(end if dash else start)
            chosen.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    if not chosen:
        raise InvalidArgument("days must name at least one weekday")
    return tuple(WEEKDAYS[day] for day in sorted(chosen))


def _weekday(word: str) -> int:
    for number, name in enumerate(DAY_NAMES):
        if len(word) >= 2 and name.startswith(word.lower()):
            return number
    raise InvalidArgument(f"days must be weekdays, such as 'mon' or 'Monday', not {word!r:.100}")
