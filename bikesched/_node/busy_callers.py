"""Polling in place of callers' notifications, which would make their commits queue. See `silent_callers.sql`."""

from __future__ import annotations

import math
import time

from bikesched._base.backoff import Backoff
from bikesched._store.listener import Listener
from bikesched._store.nodes import Poll

QUICK_POLL = 0.02  # seconds; each poll that finds jobs brings three statements, however few the jobs are
SLOWEST_POLL = 0.8  # while a silent caller's transaction stays open
MOST_READS = 5000  # dead index entries in one poll. With more, as under an old snapshot, notifications are cheaper
FIRST_SPELL, LONGEST_SPELL = 0.1, 4.0


class BusyCallers:
    """While callers' transactions overlap, the node polls for spells that grow. After each it listens again."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._spells = Backoff(FIRST_SPELL, LONGEST_SPELL)
        self._polls_until = time.monotonic() - FIRST_SPELL
        self._reads = 0

    def note_overlap(self) -> bool:
        """Returns whether a spell of polling begins."""
        now = time.monotonic()
        if now < self._polls_until or self._reads > MOST_READS:
            return False
        if now > self._polls_until + FIRST_SPELL:
            self._spells.reset()
        self._polls_until = now + self._spells.next()
        return True

    async def before_poll(self) -> None:
        await self._listener.ask_callers_to_notify(time.monotonic() >= self._polls_until)

    def next_poll(self, found: Poll) -> float:
        """The seconds after which the node must poll again to find the work of silent callers."""
        self._reads = found["reads"]
        if self._reads > MOST_READS:
            self._polls_until = min(self._polls_until, time.monotonic())
        if not self._listener.receiving:
            return math.inf  # it polls often anyway
        if not self._listener.asks_callers:
            return QUICK_POLL
        if found["silent_callers"]:  # the longer a transaction has been open, the less likely is its commit
            return min(max(QUICK_POLL, (time.monotonic() - self._polls_until) / 10), SLOWEST_POLL)
        return math.inf
