"""UUIDv7s, made by the client so that a write whose response was lost can be sent again."""

from __future__ import annotations

import os
import threading
import time

_COUNTS = [f"7{count:03x}8" for count in range(4096)]  # between the version and the variant


class _Source:
    """An id has 48 bits of time, 12 that order the ids of one millisecond, and 60 random ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._millisecond = 0
        self._prefix = ""
        self._count = 0
        self._random: list[str] = []
        self._pid = os.getpid()

    def new_id(self) -> str:
        """Ascending, and as hex text, which is several times cheaper to make than a `UUID`."""
        with self._lock:
            self._count += 1
            if time.time() * 1000 >= self._millisecond + 1 or self._count == len(_COUNTS):
                self._millisecond = max(int(time.time() * 1000), self._millisecond + 1)
                self._prefix, self._count = f"{self._millisecond:012x}", 0
                if self._pid != os.getpid():  # uWSGI forks without calling the hook below
                    self._pid, self._random = os.getpid(), []
            if not self._random:
                self._random = os.urandom(8 * 256).hex(" ", 8).split()
            return f"{self._prefix}{_COUNTS[self._count]}{self._random.pop()[1:]}"


_source = _Source()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_source.__init__)  # type: ignore[misc]
new_id = _source.new_id
