"""Paging both ways through a list that is shown newest first."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import TypeVar
from uuid import UUID

from bikesched._base import arguments as check
from bikesched._base.errors import InvalidArgument
from bikesched._model.admin import Page
from bikesched._store.admin import Cursor, Slice

T = TypeVar("T")

MAX_PAGE = 10_000

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


async def page_of(
    read: Callable[[Slice], Awaitable[list[T]]],
    key: Callable[[T], Cursor],
    limit: int,
    after: object,
    before: object,
    fits: Callable[[T], bool] = lambda row: True,
) -> Page[T]:
    """`read` returns the rows of a slice in its order, and `key` a row's sort key. The page ends early at a row that
    no longer `fits`."""
    limit = check.integer(limit, "limit", 1, MAX_PAGE)
    start, end = _parse(after, "after"), _parse(before, "before")
    if start and end:
        raise InvalidArgument("after and before cannot be given together")

    async def read_page(newest_first: bool, past: Cursor | None) -> tuple[list[T], bool]:
        rows = await read(Slice(newest_first, limit + 1, past))
        items = list(takewhile(fits, rows[:limit]))
        return items, len(rows) > len(items)

    if end:
        items, more = await read_page(False, end)
        if more:
            return Page(items[::-1], _format(key(items[0])), _format(key(items[-1])))
    # With no more than a page before `end`, this reads the first page, so that it is a full one.
    items, more = await read_page(True, start)
    following = _format(key(items[-1])) if more else None
    return Page(items, following, None if start is None else _format(key(items[0]) if items else start))


def _format(cursor: Cursor) -> str:
    return f"{(cursor.time - _EPOCH) // _MICROSECOND}-{cursor.id.hex}"


def _parse(cursor: object, argument: str) -> Cursor | None:
    if cursor is None:
        return None
    if not isinstance(cursor, str):
        raise check.wrong_type(argument, "a cursor of a page", cursor)
    if not (parts := re.fullmatch(r"([0-9]{1,17})-([0-9a-f]{32})", cursor.strip())):
        raise InvalidArgument(f"{argument} must be the `next` or `previous` cursor of a page, not {cursor[:60]!r}")
    return Cursor(_EPOCH + int(parts[1]) * _MICROSECOND, UUID(parts[2]))
