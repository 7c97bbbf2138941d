"""Rows as the arrays that the SQL functions take. Each element costs asyncpg time, so few are sent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def columns(rows: Sequence[tuple[object, ...]]) -> list[Any]:
    """A column that no row uses is not sent."""
    return [
        None if column[0] is None and column.count(None) == len(rows) else column for column in zip(*rows, strict=True)
    ]


def folded(column: Sequence[object] | None) -> Sequence[object] | None:
    """A column that holds one value throughout is sent as that one, for `bikesched_unfolded` to restore."""
    return column[:1] if column and column.count(column[0]) == len(column) else column
