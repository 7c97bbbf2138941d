"""The rules that say when a recurring job is due."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta, tzinfo
from typing import TYPE_CHECKING

from bikesched._base.arguments import aware, seconds
from bikesched._base.errors import InvalidArgument, MissingExtra
from bikesched._base.wording import plural
from bikesched._recurrence.cron_syntax import cron_expression
from bikesched._recurrence.spellings import WEEKDAYS, time_of_day, weekdays
from bikesched._recurrence.wall_clock import next_instant, zone_name

if TYPE_CHECKING:
    from cronsim import CronSim

_ANY_DAY = datetime(2000, 1, 1)


class Recurrence(ABC):
    """When a recurring job is due. Subclass it for a rule of your own.

    A subclass is stored by its name and its attributes, so every node must have imported it. The attributes may be
    plain values, dates, times, durations, zones, other recurrences, and collections of those.
    """

    @abstractmethod
    def next_after(self, moment: datetime) -> datetime | None:
        """Return the first due time strictly after `moment`, as an aware datetime, or None if there is no more."""

    def __str__(self) -> str:
        return type(self).__name__ if type(self).__repr__ is object.__repr__ else repr(self)


@dataclass(frozen=True, init=False)
class FixedRate(Recurrence):
    """Due at even intervals, however long each occurrence takes."""

    every: timedelta

    def __init__(self, every: timedelta | float) -> None:
        vars(self).update(every=_interval(every, "every"))

    def next_after(self, moment: datetime) -> datetime | None:
        """Return the time one interval after `moment`, in UTC."""
        return _later(moment, self.every)

    def __str__(self) -> str:
        return f"every {_format_interval(self.every)}"


@dataclass(frozen=True, init=False)
class FixedDelay(Recurrence):
    """Due a fixed time after the previous occurrence ended."""

    delay: timedelta

    def __init__(self, delay: timedelta | float) -> None:
        vars(self).update(delay=_interval(delay, "delay"))

    def next_after(self, moment: datetime) -> datetime | None:
        """Return the time one delay after `moment`, in UTC."""
        return _later(moment, self.delay)

    def __str__(self) -> str:
        return f"{_format_interval(self.delay)} after each run"


class _WallClockRule(Recurrence):
    """A rule that names times on a zone's clock."""

    tz: str

    def next_after(self, moment: datetime) -> datetime | None:
        """Return the first due time strictly after `moment`, in UTC."""
        try:
            return next_instant(aware(moment, "moment"), self.tz, self._next_wall, self._stays_regular)
        except OverflowError:
            return None

    @abstractmethod
    def _next_wall(self, wall: datetime) -> datetime | None: ...

    def _stays_regular(self, change: timedelta) -> bool:
        return False


@dataclass(frozen=True, init=False)
class Daily(_WallClockRule):
    """Due every day at a time of day, such as "03:00", in the zone `tz` (UTC by default).

    A time that a clock change skips is due right after the change, and a repeated one is due once.
    """

    at: time
    tz: str

    def __init__(self, at: str | time, tz: str | tzinfo | None = None) -> None:
        vars(self).update(at=time_of_day(at), tz=_zone_for(at, tz))

    def _next_wall(self, wall: datetime) -> datetime:
        return _next_time_of_day(wall, self.at, WEEKDAYS)

    def __str__(self) -> str:
        return f"daily at {_format_time(self.at)} {self.tz}"


@dataclass(frozen=True, init=False)
class Weekly(_WallClockRule):
    """Due on some weekdays, such as `["mon", "thu"]` or "mon-fri", at a time of day that works as in `Daily`."""

    days: tuple[str, ...]
    at: time
    tz: str

    def __init__(self, days: str | Iterable[str], at: str | time, tz: str | tzinfo | None = None) -> None:
        vars(self).update(days=weekdays(days), at=time_of_day(at), tz=_zone_for(at, tz))

    def _next_wall(self, wall: datetime) -> datetime:
        return _next_time_of_day(wall, self.at, self.days)

    def __str__(self) -> str:
        return f"every {', '.join(self.days).title()} at {_format_time(self.at)} {self.tz}"


@dataclass(frozen=True, init=False)
class Cron(_WallClockRule):
    """Due when a cron expression matches the clock in the zone `tz` (UTC by default). Needs the `cron` extra.

    The fields are minute, hour, day of month, month and day of week, after an optional one for the second. If both day
    fields are set, either may match. An expression that matches every hour keeps its interval through a clock change;
    any other names times of day, which are treated as in `Daily`. An expression that dialects of cron read differently
    is refused, with the way to write it.
    """

    expr: str
    tz: str

    def __init__(self, expr: str, tz: str | tzinfo | None = None) -> None:
        self._set_expression(cron_expression(expr), tz)

    @classmethod
    def _from_stored(cls, expr: str, tz: str) -> Cron:
        """An expression that is refused as ambiguous today may be stored already, and must go on running."""
        rule = object.__new__(cls)
        rule._set_expression(expr, tz)
        return rule

    def _set_expression(self, expr: str, tz: str | tzinfo | None) -> None:
        vars(self).update(expr=expr, tz=zone_name(tz))
        if self._next_wall(_ANY_DAY) is None:
            raise InvalidArgument(f"expr {expr!r} never matches: no date fits its day-of-month, month and day-of-week")

    def _matches_after(self, wall: datetime) -> CronSim:
        try:
            from cronsim import CronSim, CronSimError
        except ImportError:
            raise MissingExtra("Cron", "cron") from None
        try:
            return CronSim(self.expr, wall)
        except CronSimError as error:
            reason = str(error).lower()
        except (TypeError, AssertionError):  # what cronsim raises for a step after "#" or "L"
            reason = "bad day-of-week"
        raise InvalidArgument(f"expr {self.expr!r:.200} is not a valid cron expression: {reason}")

    def _next_wall(self, wall: datetime) -> datetime | None:
        return next(self._matches_after(wall), None)

    def _stays_regular(self, change: timedelta) -> bool:
        fields, shift = self._matches_after(_ANY_DAY), change // timedelta(minutes=1)
        return len(fields.hours) == 24 and {(minute + shift) % 60 for minute in fields.minutes} == fields.minutes

    def __str__(self) -> str:
        return f"cron {self.expr} {self.tz}"


def _interval(value: timedelta | float, name: str) -> timedelta:
    interval = timedelta(seconds=seconds(value, name, positive=True))
    if not interval:
        raise InvalidArgument(f"{name} must be at least a microsecond, not {value!r}")
    return interval


def _later(moment: datetime, interval: timedelta) -> datetime | None:
    try:
        return aware(moment, "moment").astimezone(UTC) + interval
    except OverflowError:
        return None


def _zone_for(at: str | time, tz: str | tzinfo | None) -> str:
    if not isinstance(at, time) or at.tzinfo is None:
        return zone_name(tz)
    if tz is not None and zone_name(tz) != zone_name(at.tzinfo):
        raise InvalidArgument(f"at is in the zone {at.tzinfo}, but tz is {tz}: give only one")
    return zone_name(at.tzinfo)


def _next_time_of_day(wall: datetime, at: time, days: tuple[str, ...]) -> datetime:
    candidate = datetime.combine(wall, at)
    while candidate <= wall or WEEKDAYS[candidate.weekday()] not in days:
        candidate += timedelta(days=1)
    return candidate


def _format_time(at: time) -> str:
    return at.isoformat("seconds" if at.second else "minutes")


def _format_interval(interval: timedelta) -> str:
    for unit in ("day", "hour", "minute", "second"):
        count, rest = divmod(interval, timedelta(**{f"{unit}s": 1}))
        if not rest:
            return plural(count, unit).replace(",", "")  # this text is stored, and has no thousands separator
    return f"{interval.total_seconds()} seconds"
