"""What callers and handlers saw, kept outside the database.

Each process appends to a file of its own, unbuffered, so a line that was written survives kill -9. Times are on the
monotonic clock, which all processes of a machine share.
"""

import os
import time
from collections import defaultdict
from typing import NamedTuple


class Entry(NamedTuple):
    pid: int
    at: float
    subject: str
    details: list[str]


class Ledger:
    def __init__(self, folder):
        self.folder = folder
        self._file = (folder / f"{os.getpid()}.ledger").open("ab", buffering=0)
        self._entries = defaultdict(list)
        self._offsets = defaultdict(int)

    def note(self, kind, subject, *details):
        self._file.write(f"{kind} {time.monotonic():.6f} {subject} {' '.join(map(str, details))}\n".encode())

    def read(self, kind):
        """Every entry of that kind so far, from all processes."""
        for entry in os.scandir(self.folder):
            # Scenarios poll this on the cores that they measure, and most files are of processes that have died.
            if not entry.name.endswith(".ledger") or entry.stat().st_size == self._offsets[path := entry.path]:
                continue
            with open(path, "rb") as file:
                file.seek(self._offsets[path])
                whole_lines, newline, _ = file.read().rpartition(b"\n")
            self._offsets[path] += len(whole_lines + newline)
            pid = int(entry.name.removesuffix(".ledger"))
            for line in whole_lines.decode().splitlines():
                its_kind, at, subject, *details = line.split()
                self._entries[its_kind].append(Entry(pid, float(at), subject, details))
        return self._entries[kind]

    def close(self):
        self._file.close()
