"""What to do when a recurrence is due: which of its ticks to run, and when it is due next."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from bikesched._base.errors import InvalidArgument
from bikesched._recurrence.rules import Cron, Daily, FixedDelay, FixedRate, Recurrence, Weekly

Missed = Literal["skip", "once", "all"]

GRACE = timedelta(minutes=1)
_STEPS_BEFORE_SEARCHING = 1_000


class Tick(NamedTuple):
    """The due time to run an occurrence for now, if any, and the next one, or None when the recurrence is finished."""

    run_for: datetime | None
    next_at: datetime | None


def plan_tick(recurrence: Recurrence, missed: Missed, due_at: datetime, now: datetime, until: datetime | None) -> Tick:
    """Plan a recurrence that has been due since `due_at` and has no live occurrence. A tick at `until` still counts.

    "all" runs each tick in turn, "once" only the latest, and "skip" the latest unless it is missed. A tick is missed
    when it is over `GRACE` late or, if earlier ticks were missed, late by over a tenth of the time to the next.
    For `FixedDelay`, `next_at` is the earliest it can be: the delay counts from the end of the occurrence.
    """
    due_at, now = due_at.astimezone(UTC), now.astimezone(UTC)
    last = now if until is None else min(now, until)
    if due_at > last:
        return Tick(None, _within(due_at, until))
    if isinstance(recurrence, FixedDelay):
        tick, following = due_at, next_due(recurrence, now)
    elif missed == "all":
        tick, following = due_at, next_due(recurrence, due_at)
    else:
        tick, following = _latest_tick(recurrence, due_at, last)
    grace = GRACE if tick == due_at or following is None else min(GRACE, (following - tick) / 10)
    return Tick(None if missed == "skip" and now - tick > grace else tick, _within(following, until))


def next_due(recurrence: Recurrence, moment: datetime) -> datetime | None:
    """`next_after` in UTC, refusing an answer from a user's rule that would make it run without pause."""
    answer = recurrence.next_after(moment)
    if answer is None:
        return None
    if not isinstance(answer, datetime) or answer.utcoffset() is None or answer.astimezone(UTC) <= moment:
        raise InvalidArgument(
            f"{type(recurrence).__name__}.next_after must return None or an aware datetime later than "
            f"{moment.isoformat()}, not {answer!r:.200}"
        )
    return answer.astimezone(UTC)


def _within(moment: datetime | None, until: datetime | None) -> datetime | None:
    return None if moment and until and moment > until else moment


def _latest_tick(recurrence: Recurrence, tick: datetime, last: datetime) -> tuple[datetime, datetime | None]:
    """The latest tick up to `last`, and the one after it."""
    if type(recurrence) is FixedRate:
        tick += (last - tick) // recurrence.every * recurrence.every
    # A user's rule may count from the moment it is given, so step through its ticks before resorting to bisection.
    steps = 0 if type(recurrence) in (Daily, Weekly, Cron) else _STEPS_BEFORE_SEARCHING
    bound = last
    while (following := next_due(recurrence, tick)) and following <= last:
        tick, steps = following, steps - 1
        if steps < 0 and tick < bound:
            middle = tick + (bound - tick) / 2
            found = next_due(recurrence, middle)
            tick, bound = (found, bound) if found and found <= last else (tick, middle)
    return tick, following
