"""Normalizes a cron expression, and refuses one that dialects of cron read differently."""

from __future__ import annotations

import re

from bikesched._base.errors import InvalidArgument, WrongType
from bikesched._recurrence.spellings import DAY_NAMES

_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_LONG_NAMES = re.compile(
    "|".join(DAY_NAMES) + "|tues|thurs?"
    "|january|february|march|april|june|july|august|sept(ember)?|october|november|december"
)
_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_WEEKDAY_NUMBER = re.compile(r"(?<![#/0-9])[0-7](?![0-9])")  # not a step, nor the 2 of MON#2
_LONGEST_STEPS = {"second": 60, "minute": 60, "hour": 24, "day-of-month": 31, "month": 12, "day-of-week": 7}


def cron_expression(expr: object) -> str:
    """Rewritten in cronsim's syntax. cronsim validates it later."""
    if not isinstance(expr, str):
        raise WrongType(f"expr must be a cron expression, such as '0 3 * * *', not {type(expr).__name__}")
    text = re.sub(" ?, ?", ",", " ".join(expr.removeprefix("\ufeff").lower().split()))
    text = _LONG_NAMES.sub(lambda name: name[0][:3], _MACROS.get(text, text)).upper()
    if problem := _ambiguity(text):
        raise InvalidArgument(f"expr {expr!r:.200} {problem}")
    text = re.sub(rf"({'|'.join(_WEEKDAYS)})L\b", lambda last: f"{_WEEKDAYS.index(last[1])}L", text)
    # Sunday is 0 to cronsim, so a range that ends with it would run backwards.
    return re.sub(r"(?<!SUN)(?<!0)-SUN", "-7", text).replace("?", "*")


def _ambiguity(text: str) -> str | None:
    """Why the expression could run at other times than its author meant, and how to write it."""
    fields = text.removeprefix("CRON(").removesuffix(")").split()
    # AWS puts a year last and has no seconds, which moves its "?" to where no other dialect has one.
    if len(fields) == 7 or (len(fields) == 6 and "?" in (fields[2], fields[4])):
        years = "" if fields[-1] == "*" else ", and limit the years with first_at= and until="
        return f"ends with a year, as in AWS or Quartz. Write {_with_names(fields[:-1], sunday=1)!r}{years}"
    if len(fields) not in (5, 6):
        return None
    *_, day, month, weekday = fields
    if "?" in "".join([*fields[:-3], month]):
        return "has a ? outside the two day fields. Write * for every value, or a number"
    numbers = _WEEKDAY_NUMBER.findall(weekday)
    if day == "?" and numbers and "0" not in numbers:
        return (
            f"numbers its weekdays, and dialects with ? disagree on those. Write {_with_names(fields, sunday=1)!r} "
            f"if 1 is Sunday, as in Quartz, or {_with_names(fields, sunday=0)!r} if 1 is Monday, as in Spring"
        )
    return _misleading_step(fields) or _unclear_days(fields, day, weekday)


def _misleading_step(fields: list[str]) -> str | None:
    for (name, longest), field in zip(list(_LONGEST_STEPS.items())[-len(fields) :], fields, strict=True):
        if any(float(step) > longest for step in re.findall("/([0-9]+)", field)):
            return f"has a step above {longest} in its {name}, but cron starts counting anew there. Use FixedRate"
    if re.search("LW?/", fields[-3]):
        return "has a step after L in its day-of-month. Put the step in the month"
    if re.search(r"(?:^|,)\w+/", fields[-1]):
        return "has a step after a single weekday. List the days, as in MON,WED,FRI, or weeks, as in MON#1,MON#3"
    return None


def _unclear_days(fields: list[str], day: str, weekday: str) -> str | None:
    """When both day fields are set, either may match. But Debian's cron needs both if one of them begins with *."""
    if {day, weekday} & {"*", "?", "*/1"} or not (day.startswith(("*", "?")) or weekday.startswith(("*", "?"))):
        return None
    either = [*fields[:-3], re.sub("^[*?]", "1-31", day), fields[-2], re.sub("^[*?]", "0-6", weekday)]
    return (
        f"sets both day fields, and dialects disagree on whether both must match. For either, write "
        f"{' '.join(either)!r}. For both, name the weeks, as in MON#1,MON#3, or check the date in the handler"
    )


def _with_names(fields: list[str], sunday: int) -> str:
    weekday = _WEEKDAY_NUMBER.sub(lambda number: _WEEKDAYS[(int(number[0]) - sunday) % 7], fields[-1])
    return " ".join([*fields[:-1], weekday]).replace("?", "*")
