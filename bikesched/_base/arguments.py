"""Checks of what callers pass. Each returns the clean value, or raises an error that names the argument."""

from __future__ import annotations

import math
import re
from datetime import UTC, datetime, timedelta
from uuid import UUID

from bikesched._base.errors import MAX_MESSAGE, InvalidArgument, WrongType, storable

Duration = timedelta | float
Key = str | int | UUID

MAX_NAME = 200
MAX_KEY = 500
MAX_INT = 2**31 - 1
MAX_SECONDS = 1000 * 365 * 86400.0  # so that now plus any duration is still a datetime

_NOT_IN_NAMES = re.compile(r"[\x00-\x1f\ud800-\udfff]")  # tabs and newlines separate names in lanes and notifications
_NOT_IN_TEXT = re.compile(r"[\x00\ud800-\udfff]")


def wrong_type(argument: str, expected: str, value: object) -> WrongType:
    return WrongType(f"{argument} must be {expected}, not {type(value).__name__}")


def seconds(value: object, name: str, positive: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, bool) or not isinstance(value, (int, float)):
        raise wrong_type(name, "a timedelta or a number of seconds", value)
    if not 0 <= value <= MAX_SECONDS or (positive and value == 0):
        least = "more than zero" if positive else "zero or more"
        raise InvalidArgument(f"{name} must be {least} and at most 1,000 years, not {value} seconds")
    return float(value)


def optional_seconds(value: object, name: str, positive: bool = False) -> float | None:
    return None if value is None else seconds(value, name, positive)


def aware(value: object, name: str) -> datetime:
    if not isinstance(value, datetime):
        raise wrong_type(name, "a datetime", value)
    if value.utcoffset() is None:
        raise InvalidArgument(f"{name} must be an aware datetime, such as datetime.now(UTC); this one has no time zone")
    try:
        return value.astimezone(UTC)
    except OverflowError:
        raise InvalidArgument(f"{name} is out of range") from None


def seconds_or_moment(value: object, name: str) -> float | datetime:
    return aware(value, name) if isinstance(value, datetime) else seconds(value, name)


def integer(value: object, name: str, least: int = 1, most: int = MAX_INT) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise wrong_type(name, "an int", value)
    if not least <= value <= most:
        raise InvalidArgument(f"{name} must be from {least:,} to {most:,}")
    return int(value)


def optional_integer(value: object, name: str, least: int = 1) -> int | None:
    return None if value is None else integer(value, name, least)


def number(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise wrong_type(name, "a number", value)
    if not -math.inf < value < math.inf:
        raise InvalidArgument(f"{name} must be finite")
    return value


def reason_of(value: object, name: str = "reason") -> str | None:
    """Text for people to read. Bad characters are escaped, not refused, so that they cannot prevent a cancel."""
    if not isinstance(value, str | None):
        raise wrong_type(name, "a str", value)
    return None if value is None else storable(value, MAX_MESSAGE)


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, "True or False", value)
    return value


def name_of(value: object, argument: str) -> str:
    return _bounded(value, argument, MAX_NAME, _NOT_IN_NAMES)


def key_of(value: object, argument: str) -> str:
    if not isinstance(value, str):
        if isinstance(value, bool) or not isinstance(value, (int, UUID)):
            raise wrong_type(argument, "a str, an int or a UUID", value)
        value = str(value)
    return _bounded(value, argument, MAX_KEY, _NOT_IN_TEXT)


def optional_key(value: object, argument: str) -> str | None:
    return None if value is None else key_of(value, argument)


def job_id_of(value: object, argument: str = "job_id") -> UUID:
    if isinstance(value, UUID):
        return UUID(int=value.int)
    if not isinstance(value, str):
        raise wrong_type(argument, "a UUID or a str", value)
    try:
        return UUID(value.strip())
    except ValueError:
        raise InvalidArgument(f"{argument} must be a UUID, not {value[:50]!r}") from None


def _bounded(value: object, argument: str, limit: int, forbidden: re.Pattern[str]) -> str:
    if not isinstance(value, str):
        raise wrong_type(argument, "a str", value)
    if not 0 < len(value) <= limit:
        raise InvalidArgument(f"{argument} must have 1 to {limit} characters, not {len(value):,}")
    if not value.isprintable() and (found := forbidden.search(value)):
        raise InvalidArgument(f"{argument} must not contain the character {found.group()!a}")
    return value if type(value) is str else str.__str__(value)  # the plain text of an enum member
