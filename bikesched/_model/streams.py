"""Streams: their typed names, what a reader gets, and cursors."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload
from uuid import UUID
from zlib import crc32

from bikesched._base.arguments import integer, name_of, wrong_type
from bikesched._base.errors import InvalidArgument

T = TypeVar("T")
Value = TypeVar("Value", covariant=True)

MAX_KEEP = 100_000

_CURSOR = re.compile(r"([0-9a-f]{32})-([0-9a-f]{8})-([0-9a-f]{12})")


class Stream(Generic[T]):
    """A stream's name and the type of its items. Each job has its own stream of that name.

    Args:
        keep: Keep only this many of the last items, and retract none. None: keep all.
    """

    @overload
    def __init__(self, name: str, item: type[T], *, keep: int | None = None) -> None: ...
    @overload
    def __init__(self, name: str, item: object = ..., *, keep: int | None = None) -> None: ...
    def __init__(self, name: str, item: object = Any, *, keep: int | None = None) -> None:
        self.name = name_of(name, "name")
        self.item_type = item
        self.keep = None if keep is None else integer(keep, "keep", 1, MAX_KEEP)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


@dataclass(frozen=True, slots=True)
class Item(Generic[Value]):
    """One item of a stream.

    Attributes:
        cursor: Pass it as `after=` to go on from here. The cursors of one stream rise when compared as strings.
        step: The step that emitted it. `bikesched:handler` if a handler with no steps did.
    """

    cursor: str
    step: str
    value: Value


@dataclass(frozen=True, slots=True)
class Retracted:
    """An attempt of `step` does not count: drop that step's items whose cursor is greater than `after`.

    Attributes:
        cursor: Pass it as `after=` to go on from here.
    """

    cursor: str
    step: str
    after: str


@dataclass(frozen=True, slots=True)
class StreamInfo:
    """One of a job's streams.

    Attributes:
        count: How many items it holds.
        cursor: A reader who passes this as `after=` gets only what comes later.
        recent: Its last items as JSON text, oldest first, if they were asked for.
    """

    name: str
    keep: int | None
    count: int
    cursor: str
    recent: tuple[Item[str], ...]


class Cursors:
    """Converts between the positions in one stream of one job, and the cursors that readers hold."""

    __slots__ = ("_job", "_name", "_prefix", "_stream")

    def __init__(self, job_id: UUID, name: str) -> None:
        self._name = name
        self._job, self._stream = job_id.hex, f"{crc32(name.encode()):08x}"
        self._prefix = f"{self._job}-{self._stream}-"

    def at(self, position: int) -> str:
        return f"{self._prefix}{position:012x}"

    def position(self, cursor: object) -> int:
        """0, the start, for no cursor or another job's. An absent HTTP header often arrives as an empty string."""
        if not isinstance(cursor, str | None):
            raise wrong_type("after", "a cursor, which is a str", cursor)
        if cursor is None or not cursor.strip():
            return 0
        if (parts := _CURSOR.fullmatch(cursor.strip().lower())) is None:
            raise InvalidArgument(f"after must be the cursor of an item, not {cursor[:80]!r}")
        job, stream, position = parts.groups()
        if job != self._job:
            return 0
        if stream != self._stream:
            raise InvalidArgument(f"after is a cursor of another stream than {self._name!r}")
        return int(position, 16)


def stream_of(stream: object) -> Stream[Any]:
    if isinstance(stream, Stream):
        return stream
    if not isinstance(stream, str):
        raise wrong_type("stream", "a Stream", stream)
    return Stream(name_of(stream, "stream"))
