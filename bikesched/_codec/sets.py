"""Loaded sets, made to iterate in the same order in every process.

Python orders a set by its members' hashes, and those of strings differ between processes. A handler that numbers its
steps while it goes through such a set would, on a replay elsewhere, give some members two steps and others none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from bikesched._codec.structure import JSON_SCALARS, layout_of, parts_of, with_parts

_SAME_HASH_EVERYWHERE = (int, float, Decimal, UUID)
_OPERATORS = [f"__{side}{name}__" for name in ("and", "or", "sub", "xor") for side in ("", "r")]
_METHODS = ["copy", "difference", "intersection", "symmetric_difference", "union"]


class SortedSet(set[Any]):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(set.__iter__(self), key=_sort_key))

    def __repr__(self) -> str:
        return _braces(self) if self else "set()"

    def pop(self) -> Any:
        if not self:
            raise KeyError("pop from an empty set")
        self.remove(first := min(set.__iter__(self), key=_sort_key))
        return first


class SortedFrozenSet(frozenset[Any]):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(frozenset.__iter__(self), key=_sort_key))

    def __repr__(self) -> str:
        return f"frozenset({_braces(self) if self else ''})"


def with_sorted_sets(value: Any) -> Any:
    """Replace the sets in a freshly loaded value."""
    kind = type(value)
    if kind in (set, frozenset):
        if all(map(_hashes_alike_everywhere, value)) and value:
            return value
        return (SortedSet if kind is set else SortedFrozenSet)(map(with_sorted_sets, value))
    parts = parts_of(value, skip_scalar_fields=True)
    replaced = {
        key: new
        for key, part in parts
        if type(part) not in JSON_SCALARS and (new := with_sorted_sets(part)) is not part
    }
    return with_parts(value, replaced) if replaced else value


def _hashes_alike_everywhere(member: object) -> bool:
    if isinstance(member, tuple):
        return all(map(_hashes_alike_everywhere, member))
    return isinstance(member, _SAME_HASH_EVERYWHERE) and not isinstance(member, Enum) and member == member


def _sort_key(member: Any) -> tuple[str, Any]:
    """Members of different classes cannot be compared, so the class comes first."""
    kind = type(member)
    if kind is str or kind is int:
        return kind.__name__, member
    if isinstance(member, frozenset):
        return "frozenset", sorted(map(_sort_key, member))
    if isinstance(member, tuple) or layout_of(kind):
        return kind.__name__, [_sort_key(part) for _, part in parts_of(member)]
    return kind.__name__, repr(member)


def _braces(members: Iterable[object]) -> str:
    return "{" + ", ".join(map(repr, members)) + "}"


def _staying_sorted(kind: type, operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: object, *others: object) -> Any:
        result = operation(self, *others)
        return result if result is NotImplemented else kind(result)

    return method


# The built-in operations return a plain set, also for a subclass.
for _kind, _base in ((SortedSet, set), (SortedFrozenSet, frozenset)):
    for _name in _OPERATORS + _METHODS:
        setattr(_kind, _name, _staying_sorted(_kind, getattr(_base, _name)))
