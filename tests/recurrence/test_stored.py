import calendar
import enum
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from bikesched._base.errors import SerializationError, WrongType
from bikesched._recurrence.rules import Cron, Daily, FixedDelay, FixedRate, Recurrence, Weekly
from bikesched._recurrence.stored import dump_recurrence, load_recurrence


class Region(enum.Enum):
    NORTH = 1


@dataclass(frozen=True, slots=True)
class Holding(Recurrence):
    value: object

    def next_after(self, moment):
        return None


class Modelled(BaseModel, Recurrence):
    day: date

    def next_after(self, moment):
        return None


class Plain(Recurrence):
    def __init__(self, minutes):
        self._pause = timedelta(minutes=minutes)

    def next_after(self, moment):
        return moment + self._pause


@pytest.mark.parametrize(
    "rule",
    [
        FixedRate(0.1),
        FixedDelay(timedelta(days=400, microseconds=1)),
        Daily("03:00:05", "Europe/Berlin"),
        Weekly("mon,thu", "09:30"),
        Cron("@daily", "Asia/Tokyo"),
        Modelled(day=date(2026, 1, 1)),
        Holding({"b": (1, [None, "\0"]), 2: frozenset({date(2026, 1, 1)}), "in": Daily("03:00"), "e": Region.NORTH}),
        Holding([datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")), time(3, tzinfo=UTC)]),
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_a_rule_comes_back_as_it_was(rule):
    loaded = load_recurrence(dump_recurrence(rule))
    assert (loaded, repr(loaded)) == (rule, repr(rule))


def test_a_plain_class_comes_back_by_its_attributes():
    start = datetime(2026, 1, 1, tzinfo=UTC)
    assert load_recurrence(dump_recurrence(Plain(5))).next_after(start) == start + timedelta(minutes=5)


def test_equal_rules_give_equal_text():
    assert dump_recurrence(FixedRate(60)) == dump_recurrence(FixedRate(timedelta(minutes=1)))
    assert dump_recurrence(Holding({0, 8})) == dump_recurrence(Holding({8, 0}))


def test_what_cannot_be_stored_is_refused():
    with pytest.raises(SerializationError, match=r"Holding.*'value'.*Calendar"):
        dump_recurrence(Holding([calendar.Calendar()]))
    with pytest.raises(WrongType, match="recurrence must be"):
        dump_recurrence("@daily")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{", "cannot be read"),
        ("[]", "cannot be read"),
        ('{"type":"Lunar"}', "no rule named Lunar"),
        ('{"type":"Daily","at":"03:00","tz":"Mars/Olympus"}', "not a known time zone"),
        ('{"type":"Canvas","module":"turtle","fields":{}}', "has not imported the class turtle.Canvas"),
        ('{"type":"Calendar","module":"calendar","fields":{}}', "has not imported"),
    ],
)
def test_an_unreadable_text_says_why_and_imports_nothing(text, reason):
    with pytest.raises(SerializationError, match=reason):
        load_recurrence(text)
    assert "turtle" not in sys.modules
