import random
import sys
from datetime import UTC, datetime, time, timedelta, timezone
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from bikesched._base.errors import InvalidArgument, MissingExtra
from bikesched._recurrence.rules import Cron, Daily, FixedDelay, FixedRate, Weekly

HOUR, QUARTER = timedelta(hours=1), timedelta(minutes=15)
# Changes of an hour, half an hour and two hours, at midnight, backwards in summer, and of a whole day.
CHANGING = [
    ("Europe/Berlin", 2025),
    ("America/New_York", 2025),
    ("Australia/Lord_Howe", 2025),
    ("Antarctica/Troll", 2025),
    ("America/Havana", 2025),
    ("America/Santiago", 2025),
    ("America/Sao_Paulo", 2017),
    ("Africa/Cairo", 2024),
    ("Africa/Casablanca", 2024),
    ("Asia/Beirut", 2025),
    ("Asia/Tehran", 2021),
    ("Europe/Dublin", 2025),
    ("Pacific/Chatham", 2025),
    ("America/St_Johns", 2025),
    ("Pacific/Apia", 2011),
]


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


def ticks(rule, start, end):
    found = []
    while (start := rule.next_after(start)) <= end:
        found.append(start)
    return found


def days_of_change(zone, year):
    days = [utc(year, 1, 1) + timedelta(days=number) for number in range(366)]
    return [a for a, b in pairwise(days) if a.astimezone(zone).utcoffset() != b.astimezone(zone).utcoffset()]


def by_watching_the_clock(matches, zone, start, end):
    """The instants at which the clock first reaches or passes a matching time."""
    found, reached = [], start.astimezone(zone).replace(tzinfo=None)
    while (start := start + QUARTER) <= end:
        passed = []
        while reached < start.astimezone(zone).replace(tzinfo=None):
            passed.append(reached := reached + QUARTER)
        if any(map(matches, passed)):
            found.append(start)
    return found


@pytest.mark.parametrize(("tz", "year"), CHANGING)
def test_times_of_day_run_once_when_the_clock_first_reaches_them(tz, year):
    zone, chance = ZoneInfo(tz), random.Random(tz)
    assert days_of_change(zone, year)
    for day in days_of_change(zone, year):
        start, end = day - 24 * HOUR, day + 48 * HOUR
        for hour in (23, 0, 1, 2, 3):
            at = time(hour, chance.choice([0, 15, 30, 45]))
            for rule, matches in [
                (Daily(at, tz), lambda wall, at=at: wall.time() == at),
                (Weekly("fri-sun", at, tz), lambda wall, at=at: wall.time() == at and wall.weekday() >= 4),
                (Cron(f"*/15 {hour} * * *", tz), lambda wall, hour=hour: wall.hour == hour),
            ]:
                expected = by_watching_the_clock(matches, zone, start, end)
                assert ticks(rule, start, end) == expected, rule
                for tick in expected:
                    moment = tick + chance.uniform(-2, 2) * HOUR
                    if later := [each for each in expected if each > moment >= start]:
                        answer = rule.next_after(moment.astimezone(zone))
                        assert (answer, answer.tzinfo) == (later[0], UTC), (rule, moment)


@pytest.mark.parametrize(("tz", "year"), CHANGING)
def test_hourly_and_faster_rules_keep_their_interval_through_changes(tz, year):
    for day in days_of_change(ZoneInfo(tz), year):
        for expr, pace in [("*/15 * * * *", QUARTER), ("0 * * * *", HOUR), ("30 0-23 * * *", HOUR)]:
            gaps = [b - a for a, b in pairwise(ticks(Cron(expr, tz), day - 3 * HOUR, day + 27 * HOUR))]
            uneven = [gap for gap in gaps if gap != pace]
            if tz == "Australia/Lord_Howe" and pace == HOUR:
                assert uneven in ([HOUR / 2], [HOUR * 1.5])
            else:
                assert not uneven, expr


@pytest.mark.parametrize("tz", ["UTC", "Europe/Berlin", "America/Santiago", "Asia/Kathmandu"])
@pytest.mark.parametrize(("expr", "count"), [("@hourly", 8760), ("30 2 * * *", 365), ("@monthly", 12)])
def test_a_year_has_every_tick_once(tz, expr, count):
    start, end = (datetime(year, 1, 1, tzinfo=ZoneInfo(tz)) for year in (2025, 2026))
    found = ticks(Cron(expr, tz), start, end)
    assert len(found) == count
    assert found == sorted(set(found))


def test_cron_has_its_standard_meaning():
    def days(expr):
        return [tick.day for tick in ticks(Cron(expr), utc(2026, 1, 1), utc(2026, 1, 31))]

    assert days("0 9 * * 0") == days("0 9 * * 7") == days("0 9 * * Sunday") == [4, 11, 18, 25]
    assert days("0 9 13 * FRI") == [2, 9, 13, 16, 23, 30]
    assert days("0 9 * * sat-sun") == [3, 4, 10, 11, 17, 18, 24, 25]
    assert Cron("0 0 29 2 *").next_after(utc(2026, 1, 1)) == utc(2028, 2, 29)


def test_intervals_count_real_time():
    before_the_change = datetime(2026, 3, 29, 1, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    for rule in (FixedRate(2 * HOUR), FixedDelay(7200)):
        assert rule.next_after(before_the_change) == utc(2026, 3, 29, 2, 30)


@pytest.mark.parametrize(
    ("text", "spellings"),
    [
        ("every 90 minutes", [FixedRate(5400), FixedRate(HOUR * 1.5)]),
        ("0.5 seconds after each run", [FixedDelay(0.5)]),
        ("daily at 15:00 UTC", [Daily("15:00"), Daily("3 PM", "utc"), Daily(time(15), UTC), Daily(" 15:00:00 ")]),
        (
            "daily at 03:00 Europe/Berlin",
            [Daily("3:00", tz="europe/berlin"), Daily(time(3, tzinfo=ZoneInfo("Europe/Berlin")))],
        ),
        ("every Mon, Tue at 09:30 UTC", [Weekly(days, "9:30") for days in (["Tues", "Monday"], "MON-TUE", "mon, tue")]),
        ("cron 0 0 * * * UTC", [Cron("@daily"), Cron(" 0  0\t* * ?\r\n")]),
        ("cron 0 9 * SEP TUE,THU UTC", [Cron("\ufeff0 9 * Sept Tues,Thurs")]),
        ("cron 0 9 * JAN,JUL MON-FRI UTC", [Cron("0 9 * january, july Monday-Friday"), Cron("0 9 * jan,jul MON-FRI")]),
    ],
)
def test_ordinary_spellings_give_one_rule(text, spellings):
    assert [str(rule) for rule in set(spellings)] == [text]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: FixedRate(0), "every"),
        (lambda: FixedRate(1e-9), "every"),
        (lambda: FixedDelay(-1), "delay"),
        (lambda: Daily("24:00"), "^at "),
        (lambda: Daily(3), "^at "),
        (lambda: Daily("03:00", "Mars/Olympus"), "^tz "),
        (lambda: Daily("03:00", timezone(HOUR)), "^tz "),
        (lambda: Daily(time(3, tzinfo=UTC), "Europe/Berlin"), "give only one"),
        (lambda: Weekly([], "03:00"), "^days "),
        (lambda: Weekly([0], "03:00"), "^days "),
        (lambda: Weekly("someday", "03:00"), "^days "),
        (lambda: Cron("0 0 31 2 *"), "day-of-month"),
        (lambda: Cron("0 0 */31 * MON#2"), "both day fields"),
        (lambda: Cron("60 * * * *"), "minute"),
        (lambda: Cron("* * *"), "number of fields"),
        (lambda: Daily("03:00").next_after(datetime(2026, 1, 1)), "moment"),
    ],
)
def test_a_wrong_rule_is_refused_naming_the_field(declare, message):
    with pytest.raises(InvalidArgument, match=message):
        declare()


def test_cron_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cronsim", None)
    with pytest.raises(MissingExtra, match=r"bikesched\[cron\]"):
        Cron("@daily")
