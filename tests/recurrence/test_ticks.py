import random
from datetime import UTC, datetime, timedelta

import pytest

from bikesched._base.errors import InvalidArgument
from bikesched._recurrence.rules import Cron, Daily, FixedDelay, FixedRate, Recurrence
from bikesched._recurrence.ticks import plan_tick

START = datetime(2026, 1, 1, tzinfo=UTC)
DAY, YEAR = 86_400, 365 * 86_400


def at(seconds):
    return None if seconds is None else START + timedelta(seconds=seconds)


class Own(Recurrence):
    def __init__(self, answer):
        self.answer, self.calls = answer, 0

    def next_after(self, moment):
        self.calls += 1
        return self.answer(moment)


@pytest.mark.parametrize(
    ("rule", "missed", "now", "until", "run_for", "next_at"),
    [
        (FixedRate(10), "skip", 9, None, 0, 10),
        (FixedRate(10), "skip", 35, None, None, 40),
        (FixedRate(10), "once", 35, None, 30, 40),
        (FixedRate(10), "all", 35, None, 0, 10),
        (FixedRate(10), "once", 35, 20, 20, None),
        (FixedRate(10), "once", 0, 10, 0, 10),
        (FixedRate(10), "all", 35, -1, None, None),
        (FixedRate(10), "once", -1, None, None, 0),
        (FixedRate(1), "once", YEAR + 0.5, None, YEAR, YEAR + 1),
        (Cron("* * * * * *"), "once", YEAR + 0.5, None, YEAR, YEAR + 1),
        (Daily("00:00"), "skip", 60, None, 0, DAY),
        (Daily("00:00"), "skip", 61, None, None, DAY),
        (Daily("00:00"), "skip", 2 * DAY + 10, None, 2 * DAY, 3 * DAY),
        (FixedDelay(10), "all", 95, None, 0, 105),
        (FixedDelay(10), "skip", 95, None, None, 105),
        (FixedDelay(10), "once", 5, 12, 0, None),
        (Own(lambda moment: None), "once", 5, None, 0, None),
        (Own(lambda moment: moment + timedelta(seconds=7)), "once", 100, None, 98, 105),
    ],
)
def test_what_runs_and_what_is_next(rule, missed, now, until, run_for, next_at):
    assert plan_tick(rule, missed, START, at(now), at(until)) == (at(run_for), at(next_at))


def test_searching_finds_the_tick_that_stepping_does():
    rule, chance = Cron("*/20 2,9 * * sat,sun", "Europe/Berlin"), random.Random(1)
    ticks = [rule.next_after(START)]
    while ticks[-1] < at(YEAR):
        ticks.append(rule.next_after(ticks[-1]))
    for index in chance.sample(range(len(ticks) - 1), 40):
        now = ticks[index] + (ticks[index + 1] - ticks[index]) * chance.choice([0, chance.random()])
        assert plan_tick(rule, "once", ticks[0], now, None) == (ticks[index], ticks[index + 1])


def test_a_long_outage_of_a_users_rule_is_not_stepped_through():
    rule = Own(lambda moment: moment.replace(microsecond=0) + timedelta(seconds=1))
    assert plan_tick(rule, "once", START, at(YEAR), None) == (at(YEAR), at(YEAR + 1))
    assert rule.calls < 1_100


@pytest.mark.parametrize("answer", [START, datetime(2030, 1, 1), "tomorrow"])
def test_a_users_rule_must_move_forward(answer):
    with pytest.raises(InvalidArgument, match=r"Own\.next_after"):
        plan_tick(Own(lambda moment: answer), "once", START, START, None)
