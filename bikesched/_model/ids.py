"""UUIDv7s, made by the client so that a write whose answer was lost can be sent again."""

from __future__ import annotations

import os
import threading
import time

_lock = threading.Lock()
_last_tick = 0


def new_ids(count: int) -> list[str]:
    """Ascending ids as hex text, which is several times cheaper to make than `UUID` objects."""
    global _last_tick
    # A tick is 1/4096 ms: the 48 bits of time, and the 12 bits that order the ids of one millisecond.
    with _lock:
        first = max(time.time_ns() * 4096 // 1_000_000, _last_tick + 1)
        _last_tick = first + count - 1
    noise = os.urandom(8 * count).hex()
    return [
        f"{(tick >> 12) << 20 | 0x70008 | (tick & 0xFFF) << 4:017x}{noise[at : at + 15]}"
        for tick, at in zip(range(first, first + count), range(0, 16 * count, 16), strict=True)
    ]


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
