from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from bikesched._base.errors import InvalidArgument
from bikesched._base.times import parse_duration, parse_time

MIDNIGHT = datetime(2027, 1, 31, tzinfo=UTC)


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("500ms", 0.5), (" 1h 30m ", 5400), ("1.5d", 129_600)])
def test_durations(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    "text",
    ["2027-01-31", "20270131", "2027-01-31 00:00", "2027-01-31t00:00z", "2027-01-31 00:00 utc", "2027-01-31T01+01"],
)
def test_spellings_of_one_time(text):
    assert parse_time(text, past=False, shown_in=UTC) == parse_time(text, past=True, shown_in=UTC) == MIDNIGHT


def test_a_duration_counts_from_now():
    with time_machine.travel(MIDNIGHT, tick=False):
        assert parse_time("2h", past=True) == MIDNIGHT - timedelta(hours=2)
        assert parse_time("2h", past=False) == MIDNIGHT + timedelta(hours=2)


@pytest.mark.parametrize("text", ["", "90", "-2h", "1h30", "2027-02-30"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(InvalidArgument, match="is neither a time"):
        parse_time(text, past=False)
