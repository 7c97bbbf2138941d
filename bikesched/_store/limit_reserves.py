"""Serving a busy node's steps from room that it has taken in advance, so that they need no statement of their own.

The database gives a reserve only while nobody waits for the limit, and only if as much again is left. It lasts a
moment. Then the rest is given back, and what was used is dated to that time.
"""

from __future__ import annotations

import asyncio
import math
import time
from dataclasses import dataclass
from functools import partial

from bikesched._model.shared_limits import Limit, Need
from bikesched._store.limit_batches import Charge, Grant, Places, Refusal
from bikesched._store.limits import LimitStore

PERIOD = 0.25  # seconds that a reserve lasts at most, and over which demand is measured
BUSY_FROM = 16  # attempts in a period
HEADROOM = 8  # a reserve is this many times the recent demand, so that it outlasts a rise
LARGEST_SHARE = 4  # a reserve is at most this fraction of its limit


@dataclass(slots=True)
class _Demand:
    attempts: int = 0
    cost: int = 0
    refused: bool = False


@dataclass(slots=True, eq=False)
class Reserve:
    """While it is open, `charge.amount` and `places.count` are what steps have of it, and are not yet stored."""

    charge: Charge | None
    places: Places | None
    most_places: int
    ends: float
    overdrawn: int = 0
    open: bool = True

    def covers(self, cost: int) -> bool:
        return not cost or (
            self.charge is not None and self.charge.amount + self.overdrawn + cost <= self.charge.stored
        )

    def has_places(self, places: int) -> bool:
        return not places or (self.places is not None and self.places.count + places <= self.most_places)


class Reserves:
    def __init__(self, store: LimitStore, slots: int) -> None:
        self.store = store
        self.loop = asyncio.get_running_loop()
        self._slots = slots
        self._open: dict[Limit, Reserve] = {}
        self._asked: dict[Limit, asyncio.Future[Grant | Refusal]] = {}
        self._demand: dict[Limit, _Demand] = {}
        self._earlier_demand: dict[Limit, _Demand] = {}
        self._period_ends = 0.0

    def coming(self, needs: list[Need]) -> list[asyncio.Future[Grant | Refusal]]:
        """The requests for reserves that are under way. Empty if some need has neither a reserve nor such a request."""
        if all(need.limit in self._asked or need.limit in self._open for need in needs):
            return [self._asked[need.limit] for need in needs if need.limit in self._asked]
        return []

    def take(self, needs: list[Need]) -> list[Reserve] | None:
        """The reserve that each of the needs was taken from, or None if not all can be."""
        if (now := time.monotonic()) > self._period_ends:
            self._earlier_demand = self._demand if now < self._period_ends + PERIOD else {}
            self._demand, self._period_ends = {}, now + PERIOD
        reserves = []
        for need in needs:
            if (reserve := self._reserve_for(need, now)) is not None:
                reserves.append(reserve)
        if len(reserves) < len(needs):
            return None
        for need, reserve in zip(needs, reserves, strict=True):
            if reserve.charge is not None:
                reserve.charge.amount += need.cost
            if reserve.places is not None:
                reserve.places.count += need.places
        return reserves

    def overdraw(self, limit: Limit, cost: int) -> asyncio.Future[None]:
        """The reserve shrinks by as much, since the limit may have had nothing else left."""
        if (reserve := self._open.get(limit)) is not None:
            reserve.overdrawn += cost
        return self.store.overdraw(limit, cost)

    def close(self, limit: Limit) -> None:
        if (asked := self._asked.pop(limit, None)) is not None:
            asked.cancel()
        if (reserve := self._open.pop(limit, None)) is not None:
            reserve.open = False
            if reserve.charge is not None:
                reserve.charge.late = True
                self.store.amend(reserve.charge)
            if reserve.places is not None:
                self.store.free(reserve.places)

    def close_all(self) -> None:
        """A limit may have been paused or changed, or the clock may have moved."""
        for limit in [*self._open, *self._asked]:
            self.close(limit)

    def _reserve_for(self, need: Need, now: float) -> Reserve | None:
        if (demand := self._demand.get(need.limit)) is None:
            demand = self._demand[need.limit] = _Demand()
        demand.attempts += 1
        demand.cost += need.cost
        if (reserve := self._open.get(need.limit)) is not None:
            if now < reserve.ends and reserve.covers(need.cost):
                return reserve if reserve.has_places(need.places) else None
            self.close(need.limit)
        earlier = self._earlier_demand.get(need.limit, demand)
        if max(demand.attempts, earlier.attempts) >= BUSY_FROM and not (demand.refused or need.limit in self._asked):
            self._ask(need, demand, HEADROOM * max(demand.cost, earlier.cost), now)
        return None

    def _ask(self, need: Need, demand: _Demand, cost: int, now: float) -> None:
        limit, declared = need.limit, need.limit._declaration
        cost = min(cost, (declared.rate_count or 0) // LARGEST_SHARE)
        places = min(need.places * self._slots, (declared.concurrency or 0) // LARGEST_SHARE)
        demand.refused = True  # until the answer says otherwise
        if cost >= need.cost * BUSY_FROM and places >= need.places:
            # What was used must be dated anew before the first entry leaves the window.
            latest_end = now + (declared.rate_per or math.inf) / 4
            asked = self._asked[limit] = self.store.request(None, [Need(limit, cost, places)])
            asked.add_done_callback(partial(self._answered, limit, demand, latest_end))

    def _answered(
        self, limit: Limit, demand: _Demand, latest_end: float, asked: asyncio.Future[Grant | Refusal]
    ) -> None:
        if wanted := self._asked.get(limit) is asked:
            del self._asked[limit]
        if asked.cancelled() or not isinstance(grant := asked.result(), Grant):
            return
        if not wanted:
            self.store.give_back(grant)
            return
        demand.refused = False
        # Counted from the answer. Otherwise a slow database's reserves would arrive spent, and its load would rise.
        ends = min(time.monotonic() + PERIOD, latest_end)
        charge, places = next(iter(grant.charges), None), grant.places
        reserve = self._open[limit] = Reserve(charge, places, places.count if places else 0, ends)
        if charge is not None:
            charge.amount = 0
        if places is not None:
            places.count = 0
        self.loop.call_later(ends - time.monotonic(), self._expire, limit, reserve)

    def _expire(self, limit: Limit, reserve: Reserve) -> None:
        if reserve.open:
            self.close(limit)
