"""UUIDv7s, made by the client so that a write whose answer was lost can be sent again."""

from __future__ import annotations

import os
import threading
import time

_NOISE_BATCH = 256
_TICKS = [f"7{tick:03x}8" for tick in range(4096)]  # between the version and the variant


class _Source:
    """A tick is 1/4096 ms: the 48 bits of time, and the 12 bits that order the ids of one millisecond."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_tick = 0
        self._noise: list[str] = []

    def new_ids(self, count: int) -> list[str]:
        with self._lock:
            tick = max(time.time_ns() * 4096 // 1_000_000, self._next_tick)
            self._next_tick = tick + count
            noise = self._noise
            if len(noise) < count:
                noise += os.urandom(8 * (count + _NOISE_BATCH)).hex(" ", 8).split()
            ids: list[str] = []
            while count:
                millisecond, ticks = f"{tick >> 12:012x}", _TICKS[tick & 0xFFF : (tick & 0xFFF) + count]
                ids += [f"{millisecond}{each}{noise.pop()[1:]}" for each in ticks]
                tick, count = tick + len(ticks), count - len(ticks)
        return ids


_source = _Source()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_source.__init__)  # type: ignore[misc]


def new_ids(count: int) -> list[str]:
    """Ascending ids as hex text, which is several times cheaper to make than `UUID` objects."""
    return _source.new_ids(count)
