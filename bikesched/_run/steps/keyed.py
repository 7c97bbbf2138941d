"""Which steps that use their idempotency key are recorded before their call.

A step that a crash cuts short has no record otherwise. That matters in three cases:

- Its name comes from data. `Renames` notices a new name only by the handler's string literals, so the step could get
  a second key.
- It runs beside other branches. One of those may record a step first after the crash, and the job then counts as
  having gone on, so that `job.patched()` is True.
- It may use a result that is later undone. A retry by hand must then name the step, and not go on under its old key.
"""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from bikesched._run.fingerprint import refers_to, spells_out
from bikesched._run.protocols import StepContext

MOST_REMEMBERED = 4096

# By code, since a handler makes a new closure or partial for each call. Hashing code is slow, so its id is the key, and
# the code is held so that its id is not reused.
_reads_key: dict[int, tuple[object, bool]] = {}


def is_recorded_first(run: StepContext, name: str, fn: Any, args: tuple[Any, ...]) -> bool:
    """The first call of a function decides whether it may read `current_step().key`, itself or through an argument."""
    called = fn
    while type(fn) is partial:
        fn = fn.func
    if hasattr(fn, "__wrapped__"):
        fn = inspect.unwrap(fn)
    code = getattr(fn, "__code__", type(fn))
    if (known := _reads_key.get(id(code))) is None:
        if len(_reads_key) >= MOST_REMEMBERED:
            _reads_key.clear()
        known = _reads_key[id(code)] = code, refers_to((fn, called, args), {"current_step", "key"}, run.handler.fn)
    return known[1] and (not spells_out(run.handler.fn, name) or run.branches.alive or run.journal.may_be_undone())
