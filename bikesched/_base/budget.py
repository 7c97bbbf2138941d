"""Counting the memory that a node's runs hold in large values."""

from __future__ import annotations

from bisect import bisect_left
from typing import Generic, TypeVar

K = TypeVar("K")

LARGE = 32 * 2**10  # as in bikesched_is_large; smaller values are not counted
SIZE_CLASSES = (LARGE, 256 * 2**10, 4 * 2**20)  # the size above which each class begins
PER_CLASS = 64 * 2**20


def size_class(size: int) -> int:
    """The index in `SIZE_CLASSES` of a large value."""
    return bisect_left(SIZE_CLASSES, size) - 1


class Budget(Generic[K]):
    """Each class of size has a budget of its own, so that a few huge values do not keep out smaller ones.

    Attributes:
        held: The bytes of each holder.
    """

    def __init__(self) -> None:
        self.held: dict[K, int] = {}
        self._used = [0] * len(SIZE_CLASSES)

    def has_room(self, size: int) -> bool:
        """A class that is not yet full takes any value, so that none is too large to run at all."""
        return self._used[size_class(size)] < PER_CLASS

    def largest(self) -> int | None:
        """The size up to which every class has room. None if all have."""
        if not self.held:
            return None
        return next((size for size, used in zip(SIZE_CLASSES, self._used, strict=True) if used >= PER_CLASS), None)

    def hold(self, holder: K, size: int) -> None:
        """Replaces what it held before."""
        self.release(holder)
        self.held[holder] = size
        self._used[size_class(size)] += size

    def release(self, holder: K) -> None:
        if size := self.held.pop(holder, 0):
            self._used[size_class(size)] -= size
