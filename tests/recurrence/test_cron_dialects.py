"""An expression from another dialect runs when its author meant it to, or is refused with the way to write it."""

import json
from datetime import UTC, datetime

import pytest

from bikesched import Cron, InvalidArgument
from bikesched._recurrence.stored import dump_recurrence, load_recurrence


def first_ticks(rule, count=3):
    moments = [datetime(2026, 1, 1, tzinfo=UTC)]
    for _ in range(count):
        moments.append(rule.next_after(moments[-1]))
    return [f"{moment:%a %d %H:%M}" for moment in moments[1:]]


@pytest.mark.parametrize(
    ("expr", "rewritten", "first"),
    [
        ("0 12 * * ? *", "0 12 * * *", "Thu 01 12:00"),
        ("cron(0 9 ? * 2-6 *)", "0 9 * * MON-FRI", "Thu 01 09:00"),
        ("15 10 ? * 6L 2026", "15 10 * * FRIL", "Fri 30 10:15"),
        ("0 0 12 ? * 2", "0 0 12 * * MON", "Mon 05 12:00"),
        ("0 0 12 ? * 2", "0 0 12 * * TUE", "Tue 06 12:00"),
        ("0 15 10 ? * 6#3", "0 15 10 * * FRI#3", "Fri 16 10:15"),
        ("0 0 12 ? * 1,7 *", "0 0 12 * * SUN,SAT", "Sat 03 12:00"),
        ("0 9 ? * 2", "0 9 * * MON", "Mon 05 09:00"),
        ("0 0 */2 * MON", "0 0 1-31/2 * MON", "Sat 03 00:00"),
        ("0 0 2 * */7", "0 0 2 * 0-6/7", "Fri 02 00:00"),
    ],
)
def test_the_refusal_gives_an_expression_that_works(expr, rewritten, first):
    with pytest.raises(InvalidArgument) as raised:
        Cron(expr)
    assert repr(rewritten) in str(raised.value)
    assert first_ticks(Cron(rewritten), 1) == [first]


@pytest.mark.parametrize(
    ("expr", "advice"),
    [
        ("*/90 * * * *", "FixedRate"),
        ("0 0 */48 * * *", "FixedRate"),
        ("0 9 * * MON/2", "MON,WED,FRI"),
        ("0 0 L/2 * *", "in the month"),
        ("? ? * * *", "Write \\*"),
        ("0 12 * * ? 2030", "until="),
    ],
)
def test_what_cron_would_run_at_other_times_is_refused(expr, advice):
    with pytest.raises(InvalidArgument, match=advice):
        Cron(expr)


@pytest.mark.parametrize(
    ("expr", "first"),
    [
        ("0 0 12 ? * MON", "Mon 05 12:00"),
        ("0 0 12 * * 1", "Mon 05 12:00"),
        ("0 0 12 ? * 0", "Sun 04 12:00"),
        ("0 0 12 2 * ?", "Fri 02 12:00"),
        ("0 0 12 ? * MON#2", "Mon 12 12:00"),
        ("0 12 */1 * MON", "Mon 05 12:00"),
        ("*/60 * * * 1-5/2", "Fri 02 00:00"),
    ],
)
def test_what_all_dialects_read_alike_is_taken(expr, first):
    assert first_ticks(Cron(expr), 1) == [first]


@pytest.mark.parametrize(
    ("expr", "ticks"),
    [
        ("0 0 */2 * MON", ["Mon 05 00:00", "Mon 19 00:00", "Mon 09 00:00"]),
        ("*/90 * * * *", ["Thu 01 01:00", "Thu 01 02:00", "Thu 01 03:00"]),
        ("0 12 * * * *", ["Thu 01 00:12", "Thu 01 01:12", "Thu 01 02:12"]),
    ],
)
def test_a_stored_expression_runs_as_it_always_did(expr, ticks):
    stored = json.dumps({"expr": expr, "type": "Cron", "tz": "UTC"}, separators=(",", ":"))
    rule = load_recurrence(stored)
    assert (first_ticks(rule), dump_recurrence(rule)) == (ticks, stored)
