"""Converts wall-clock times to instants, across the clock changes that skip some times and repeat others."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from bikesched._base.errors import InvalidArgument, WrongType

_SECOND = timedelta(seconds=1)


def zone_name(tz: object) -> str:
    """The IANA name of a zone given by name, in any case, or as a `ZoneInfo`."""
    name = "UTC" if tz is None or tz == UTC else getattr(tz, "key", tz)
    if not isinstance(name, str):
        raise WrongType(f"tz must be a zone's name, such as 'Europe/Berlin', or a ZoneInfo, not {tz!r}")
    spelling = name.strip().lower()
    if spelling == "utc":
        return "UTC"
    if spelling not in _known_zones():
        hint = "use a name such as 'Europe/Berlin'" if _known_zones() else "install the tzdata package"
        raise InvalidArgument(f"tz {name!r:.100} is not a known time zone: {hint}")
    return _known_zones()[spelling]


@cache
def _known_zones() -> dict[str, str]:
    # "localtime" would mean another zone on each node.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


class _Change(NamedTuple):
    at: datetime
    start: datetime  # the clock times from `start` up to `end` are skipped or repeated
    end: datetime
    repeats: bool


def next_instant(
    moment: datetime,
    tz: str,
    next_wall: Callable[[datetime], datetime | None],
    stays_regular: Callable[[timedelta], bool],
) -> datetime | None:
    """The first instant after `moment` that a rule names, in UTC.

    `next_wall` gives the rule's next naive clock time. A skipped time is due at the change, and a repeated one only
    the first time. The exception is a rule whose interval `stays_regular` through a change of that size, such as an
    hourly one: it is due whenever the clock matches.
    """
    zone = UTC if tz == "UTC" else ZoneInfo(tz)
    local = moment.astimezone(UTC).astimezone(zone)
    now = local.replace(tzinfo=None, fold=0)
    wall = next_wall(now)
    if change := _change_at(now, zone):
        if not local.fold and wall and wall < change.end:
            return _instant(wall, zone)
        if stays_regular(change.end - change.start):
            again = wall if local.fold else next_wall(change.start - _SECOND)
            if again and again < change.end:
                return _instant(again, zone, fold=1)
        wall = next_wall(change.end - _SECOND)
    while wall and (change := _change_at(wall, zone)) and not change.repeats:
        if not stays_regular(change.end - change.start):
            return change.at
        wall = next_wall(change.end - _SECOND)
    return _instant(wall, zone) if wall else None


def _instant(wall: datetime, zone: tzinfo, fold: int = 0) -> datetime:
    return wall.replace(tzinfo=zone, fold=fold).astimezone(UTC)


def _change_at(wall: datetime, zone: tzinfo) -> _Change | None:
    """The change that skips or repeats this clock time, if there is one."""
    wall = wall.replace(microsecond=0)
    by_old_offset, by_new_offset = _instant(wall, zone), _instant(wall, zone, fold=1)
    if by_old_offset == by_new_offset:
        return None
    # zoneinfo does not list its changes, but this one lies between the two readings.
    before, after = sorted((by_old_offset, by_new_offset))
    size, old_offset = after - before, before.astimezone(zone).utcoffset()
    while after - before > _SECOND:
        middle = before + (after - before) // _SECOND // 2 * _SECOND
        before, after = (middle, after) if middle.astimezone(zone).utcoffset() == old_offset else (before, middle)
    shown = after.astimezone(zone).replace(tzinfo=None, fold=0)
    if by_old_offset < by_new_offset:
        return _Change(after, shown, shown + size, repeats=True)
    return _Change(after, shown - size, shown, repeats=False)
