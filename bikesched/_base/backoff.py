"""Pauses that grow with each failure in a row."""

from __future__ import annotations

import asyncio


def grown(first: float, factor: float, times: int, longest: float) -> float:
    """`first`, multiplied by `factor` that many times, but no more than `longest`."""
    try:
        return min(first * float(factor) ** times, longest)
    except OverflowError:
        return longest if first else 0


class Backoff:
    """The pauses of one retry loop. Each is twice the one before, up to `longest`.

    Attributes:
        failures: How many pauses have been taken since the last `reset`.
    """

    __slots__ = ("_first", "_longest", "failures")

    def __init__(self, first: float, longest: float) -> None:
        self.failures = 0
        self._first = first
        self._longest = longest

    def next(self) -> float:
        """Count a failure, and return the seconds to wait after it."""
        self.failures += 1
        return grown(self._first, 2, self.failures - 1, self._longest)

    async def sleep(self) -> None:
        await asyncio.sleep(self.next())

    def reset(self) -> None:
        self.failures = 0
