"""The waits for messages in a node's running jobs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from uuid import UUID

LINGER = 1.0  # seconds
LONGEST_LINGERING_RUN = 30.0  # seconds, after which a run suspends, so that its job can move to another node
LINGERING_PER_SLOT = 20
MOST_EMPTY = 50_000  # addresses that are remembered as empty

Lend = Callable[[UUID], AbstractAsyncContextManager[object]]


class Receivers:
    """Tells each wait when one of its addresses gets a message.

    A run that has taken a message may *linger* at its next wait: it lends its slot and stays in memory for a moment.
    So a lively conversation needs no suspension, claim and replay for each message.
    """

    def __init__(self) -> None:
        self._by_address: dict[str, dict[Callable[[], None], None]] = {}  # the inner dicts are sets that keep order
        self._empty: set[str] = set()
        self._lend: Lend | None = None
        self._is_notified: Callable[[], bool] = bool
        self._most_lingering = 0
        self._lingering: set[asyncio.Future[None]] = set()
        self._ended_at = 0.0  # runs that were claimed before this moment linger no more

    def add(self, addresses: Iterable[str], callback: Callable[[], None]) -> None:
        for address in addresses:
            self._by_address.setdefault(address, {})[callback] = None

    def remove(self, addresses: Iterable[str], callback: Callable[[], None]) -> None:
        for address in addresses:
            del self._by_address[address][callback]
            if not self._by_address[address]:
                del self._by_address[address]

    def note_empty(self, addresses: Iterable[str]) -> None:
        """Remember that these have no message, until one is announced. If that is wrong, a run only lingers in vain."""
        if len(self._empty) >= MOST_EMPTY:
            self._empty.clear()
        self._empty.update(addresses)

    def are_empty(self, addresses: set[str]) -> bool:
        return addresses <= self._empty

    def tell(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            self._empty.discard(address)
            for callback in self._by_address.get(address, ()):
                callback()

    def allow_lingering(self, lend: Lend, is_notified: Callable[[], bool], slots: int) -> None:
        self._lend, self._is_notified, self._most_lingering = lend, is_notified, LINGERING_PER_SLOT * slots

    def end_lingering(self) -> None:
        """Let the present runs suspend, since the node is stopping or their queue may be paused."""
        self._ended_at = time.monotonic()
        for woken in self._lingering:
            wake(woken)

    def may_linger(self, claimed: float) -> bool:
        """`claimed` is when the job was claimed, on the monotonic clock."""
        recent = claimed > max(self._ended_at, time.monotonic() - LONGEST_LINGERING_RUN)
        return recent and len(self._lingering) < self._most_lingering and self._is_notified()

    async def linger(self, job_id: UUID, woken: asyncio.Future[None]) -> None:
        """Lend the job's slot until `woken` is done, or for a moment."""
        assert self._lend is not None
        timer = woken.get_loop().call_later(LINGER, wake, woken)
        self._lingering.add(woken)
        try:
            async with self._lend(job_id):
                await woken
        finally:
            timer.cancel()
            self._lingering.remove(woken)


def wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
