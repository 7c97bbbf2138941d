"""Reading and replacing stored values, a column and a batch at a time."""

from __future__ import annotations

from hashlib import sha256
from typing import NamedTuple, TypedDict, cast

from bikesched._codec.reencryption import FieldForm
from bikesched._store.session import Session

ROWS_AT_ONCE = 5_000


class ValueColumn(TypedDict):
    """A row of `bikesched_value_columns`."""

    number: int
    form: FieldForm


class StoredField(TypedDict):
    """A row of `bikesched_values_to_rewrite`."""

    key: str
    stored: str | None
    context: list[str] | None


class Replacement(NamedTuple):
    key: str
    old: str
    new: str


async def value_columns(session: Session) -> list[ValueColumn]:
    return sorted(cast("list[ValueColumn]", await session.call("value_columns")), key=lambda column: column["number"])


async def values_to_rewrite(session: Session, column: int, header: str, after: str | None) -> list[StoredField]:
    """Empty at the end of the table. Otherwise, go on after the last row's key."""
    rows = await session.call("values_to_rewrite", column, header, after, session.batch_size(ROWS_AT_ONCE))
    return cast("list[StoredField]", rows)


async def rewrite_values(session: Session, column: int, replacements: list[Replacement]) -> int:
    """Returns how many it replaced. The others were locked, or have changed since they were read."""
    keys, old, new = zip(*replacements, strict=True)
    digests = [sha256(text.encode()).digest() for text in old]
    changed: int = await session.value("rewrite_values", column, keys, digests, new)
    return changed
