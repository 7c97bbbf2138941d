"""Serving a busy node's steps from room that it has taken in advance, so that they need no statement of their own.

The database gives a reserve only while nobody waits for the limit, and only if as much again is left. It lasts a
moment. Then the rest is given back, and what was used is dated to that time. The next one is asked for
shortly before, so that steps need not wait for it.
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
RENEWED_AFTER = 0.8  # of its time or its cost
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
    renews: float  # when to ask for the next; infinite once that is done
    overdrawn: int = 0
    open: bool = True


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
        for n, need in enumerate(needs):
            reserve = reserves[n]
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
        if (reserve := self._open.get(limit)) is not None:
            self._close(limit, reserve)

    def close_all(self) -> None:
        """A limit may have been paused or changed, or the clock may have moved."""
        for limit in [*self._open, *self._asked]:
            self.close(limit)

    def _close(self, limit: Limit, reserve: Reserve) -> None:
        if reserve.open:
            reserve.open = False
            del self._open[limit]
            if reserve.charge is not None:
                reserve.charge.late = True
                self.store.amend(reserve.charge)
            if reserve.places is not None:
                self.store.free(reserve.places)

    def _reserve_for(self, need: Need, now: float) -> Reserve | None:
        if (demand := self._demand.get(need.limit)) is None:
            demand = self._demand[need.limit] = _Demand()
        demand.attempts += 1
        demand.cost += need.cost
        if (reserve := self._open.get(need.limit)) is not None:
            charge, places = reserve.charge, reserve.places
            used = (charge.amount + reserve.overdrawn + need.cost) / charge.stored if charge and need.cost else 0
            if now < reserve.ends and used <= 1 and (charge is not None or not need.cost):
                if reserve.renews < math.inf and (now > reserve.renews or used > RENEWED_AFTER):
                    reserve.renews = math.inf
                    self._ask(need, demand, now, early=True)
                fits = not need.places or (places is not None and places.count + need.places <= reserve.most_places)
                return reserve if fits else None
            self._close(need.limit, reserve)
        self._ask(need, demand, now, early=False)
        return None

    def _ask(self, need: Need, demand: _Demand, now: float, early: bool) -> None:
        """Ask for a reserve, if the node is busy. An `early` request may be refused for the one that is still open."""
        limit, declared = need.limit, need.limit._declaration
        earlier = self._earlier_demand.get(limit, demand)
        if max(demand.attempts, earlier.attempts) < BUSY_FROM or demand.refused or limit in self._asked:
            return
        cost = min(HEADROOM * max(demand.cost, earlier.cost), (declared.rate_count or 0) // LARGEST_SHARE)
        places = min(need.places * self._slots, (declared.concurrency or 0) // LARGEST_SHARE)
        demand.refused = not early  # until the answer says otherwise
        if cost >= need.cost * BUSY_FROM and places >= need.places:
            # What was used must be dated anew before the first entry leaves the window.
            latest_end = now + (declared.rate_per or math.inf) / 4
            asked = self._asked[limit] = self.store.request(None, [Need(limit, cost, places, need.window)])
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
        if (previous := self._open.get(limit)) is not None:
            self._close(limit, previous)
        # Counted from the answer. Otherwise a slow database's reserves would arrive spent, and its load would rise.
        now = time.monotonic()
        lasts = min(PERIOD, latest_end - now)
        charge, places = next(iter(grant.charges), None), grant.places
        reserve = Reserve(charge, places, places.count if places else 0, now + lasts, now + lasts * RENEWED_AFTER)
        self._open[limit] = reserve
        if charge is not None:
            charge.amount = 0
        if places is not None:
            places.count = 0
        self.loop.call_later(lasts, self._close, limit, reserve)
