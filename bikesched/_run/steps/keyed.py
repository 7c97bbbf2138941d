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

# By code, since a handler makes a new closure or partial for each call. Hashing code is slow, so its id is the key, and
# the code is held so that its id is not reused.
_reads_key: dict[int, tuple[object, bool]] = {}


def is_recorded_first(handler: object, name: str, fn: Any) -> bool:
    """Whether `fn` may read `current_step().key`, under a name that the handler does not spell out."""
    while type(fn) is partial:
        fn = fn.func
    if hasattr(fn, "__wrapped__"):
        fn = inspect.unwrap(fn)
    code = getattr(fn, "__code__", type(fn))
    if (known := _reads_key.get(id(code))) is None:
        if len(_reads_key) >= MOST_REMEMBERED:
            _reads_key.clear()
        known = _reads_key[id(code)] = code, refers_to(fn, {"current_step", "key"}, handler)
    return known[1] and name not in literals(handler)
