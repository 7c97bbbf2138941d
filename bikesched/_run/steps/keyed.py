"""Which steps are recorded before their call, so that a new name cannot give them a second idempotency key.

A step that a crash cuts short has no record. `Renames` notices a new name for it by the handler's string literals,
which says nothing about a name that is computed from data.
"""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from bikesched._run.fingerprint import literals, refers_to

MOST_REMEMBERED = 4096

_reads_key: dict[object, bool] = {}  # by code, since a handler makes a new closure or partial for each call


def is_recorded_first(handler: object, name: str, fn: Any) -> bool:
    """Whether `fn` may read `current_step().key`, under a name that the handler does not spell out."""
    while type(fn) is partial:
        fn = fn.func
    if hasattr(fn, "__wrapped__"):
        fn = inspect.unwrap(fn)
    code = getattr(fn, "__code__", type(fn))
    if (reads := _reads_key.get(code)) is None:
        if len(_reads_key) >= MOST_REMEMBERED:
            _reads_key.clear()
        reads = _reads_key[code] = refers_to(fn, {"current_step", "key"}, handler)
    return reads and name not in literals(handler)
