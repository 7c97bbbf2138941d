"""Wrong arguments to `job.*`."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import Any

from bikesched._model.arguments import wrong_type
from bikesched._model.errors import InvalidArgument
from bikesched._run.outcome import permanent


class checked:
    """Makes an `InvalidArgument` name its step. Uncaught, it fails the job, since a retry would pass the same."""

    __slots__ = ("_step",)

    def __init__(self, step: object) -> None:
        self._step = step

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, InvalidArgument):
            if self._step is not None:
                error.args = (f"step {self._step!r:.250}: {error}",)
            permanent(error)


def function(value: Any, argument: str) -> Callable[..., Any]:
    if not callable(value):
        if hasattr(value, "cr_frame"):
            value.close()  # or Python would add a warning that it was never awaited
        raise wrong_type(argument, "a function, passed without calling it: job.step(name, fn, *args)", value)
    return value  # type: ignore[no-any-return]
