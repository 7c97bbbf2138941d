"""Checking the arguments of `job.*` methods."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta
from types import TracebackType
from typing import Any

from bikesched._base.arguments import Duration, seconds_or_moment, wrong_type
from bikesched._base.errors import InvalidArgument, WrongType
from bikesched._run.outcome import permanent

When = Duration | datetime


def blame(error: InvalidArgument, step: object) -> InvalidArgument:
    """Makes the error name its step. Uncaught, it then fails the job, since a retry would pass the same."""
    if step is not None:
        error.args = (f"step {step!r:.250}: {error}",)
    return permanent(error)


class checked:
    """Applies `blame` to an `InvalidArgument` that its block raises."""

    __slots__ = ("_step",)

    def __init__(self, step: object) -> None:
        self._step = step

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, InvalidArgument):
            blame(error, self._step)


def when(value: object, argument: str) -> float | datetime:
    """Seconds or a moment. A negative duration counts as 0, since `deadline - now` turns negative on a late replay."""
    length = value.total_seconds() if isinstance(value, timedelta) else value
    return 0.0 if isinstance(length, int | float) and length < 0 else seconds_or_moment(value, argument)


def duration_or_until(duration: object, until: object) -> object:
    if (duration is None) == (until is None):
        raise WrongType("give either a duration or until=")
    return until if duration is None else duration


def function(value: Any, argument: str) -> Callable[..., Any]:
    if not callable(value):
        if hasattr(value, "cr_frame"):
            value.close()  # or Python would add a warning that it was never awaited
        raise wrong_type(argument, "a function, passed without calling it: job.step(name, fn, *args)", value)
    return value  # type: ignore[no-any-return]
