"""Formatting tracebacks. Python's own code takes longer over a stack than all the rest of a failed attempt does.

Jobs mostly fail in the same few places, so the text of each stack is kept.
"""

from __future__ import annotations

import traceback
from types import CodeType, TracebackType

from bikesched._base.odd_exceptions import attribute, members

MAX_STACKS = 256


class _FormattedStack(traceback.StackSummary):
    def __init__(self, first: TracebackType, codes: list[CodeType]) -> None:
        super().__init__(frames := traceback.extract_tb(first))
        self._lines = frames.format()
        self._codes = codes  # keeps their ids from being reused

    def format(self, **_: object) -> list[str]:
        return self._lines


_stacks: dict[tuple[int, ...], _FormattedStack] = {}


def format_exception(error: BaseException) -> list[str]:
    """What `traceback.format_exception` gives."""
    whole = traceback.TracebackException(type(error), error, attribute(error, "__traceback__"), limit=0, compact=True)
    pending: list[tuple[traceback.TracebackException | None, BaseException]] = [(whole, error)]
    while pending:
        described, exception = pending.pop()
        if described is None:
            continue
        if (first := attribute(exception, "__traceback__")) is not None:
            described.stack = _stack_from(first)
        pending.append((described.__cause__, attribute(exception, "__cause__")))
        pending.append((described.__context__, attribute(exception, "__context__")))
        if described.exceptions:
            pending += zip(described.exceptions, members(exception), strict=True)
    return list(whole.format())


def _stack_from(first: TracebackType) -> _FormattedStack:
    codes, places = [], list[int]()
    entry: TracebackType | None = first
    while entry is not None:
        codes.append(code := entry.tb_frame.f_code)
        places += id(code), entry.tb_lasti, entry.tb_lineno  # code objects of different files can be equal
        entry = entry.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= MAX_STACKS:
            _stacks.clear()
        stack = _stacks[key] = _FormattedStack(first, codes)
    return stack
