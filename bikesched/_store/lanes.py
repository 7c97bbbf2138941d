"""Naming a lane: the due jobs of one name, queue, priority and kind, in the order in which they are claimed."""

from __future__ import annotations

from typing import NamedTuple

BEFORE_ALL = bytes(1)  # a cursor before every job's sort key
PAST_ALL = b"\xff" * 29  # a cursor after every job's sort key
_YEAR_2000 = 946_684_800  # from which PostgreSQL counts


def priority_part(cursor: bytes) -> bytes:
    """The start of a sort key, which is lower for a higher priority."""
    return cursor[:4]


def due_time(sort_key: bytes) -> float:
    """The due time in a sort key, in seconds since the epoch."""
    return int.from_bytes(sort_key[4:12]) / 1e6 + _YEAR_2000


def is_turn(cursor: bytes) -> bool:
    """Whether `bikesched_turn_cursor` made it, for a lane whose groups take turns."""
    return len(cursor) == 12


class LaneKey(NamedTuple):
    """The parts of the text that `bikesched_lane` makes.

    Attributes:
        kind: "first" for jobs that have not started yet, "suspect" for those that may have crashed nodes.
    """

    name: str
    queue: str
    priority: int
    kind: str

    @classmethod
    def parse(cls, text: str) -> LaneKey:
        name, queue, priority, kind = text.split("\t")
        return cls(name, queue, int(priority), kind)

    def __str__(self) -> str:
        return "\t".join(map(str, self))
