"""The costs and places that one attempt has taken from its limits, and the real costs that it reports."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol
from uuid import UUID

from bikesched._base.tasks import running_loop
from bikesched._model.shared_limits import Limit, Need
from bikesched._run.branches import Branches
from bikesched._run.node_context import NodeContext
from bikesched._store.limit_batches import Asker, Charge, Grant, Places
from bikesched._store.limit_reserves import Reserve

# A window allows for this much time between a grant and its call: see bikesched_rate_span.
LATE_SHARE, LATEST = 1 / 25, 0.1
# A late entry is moved to the present, which is safe only while it is in its window. This leaves time for the move.
STALE_SHARE = 1 / 2

_counting = threading.Lock()


class PermitOwner(Protocol):
    """What `Permit` needs of its run. `Run` documents the members."""

    id: UUID
    node: NodeContext
    reported: bool

    @property
    def branches(self) -> Branches: ...


@dataclass(slots=True)
class _Paid:
    charge: Charge
    cost: int
    reserve: Reserve | None  # which stores the charge when it closes


class Permit:
    __slots__ = ("_covered", "_granted", "_paid", "_places", "_run", "_shortest", "_spent", "used")

    def __init__(self, run: PermitOwner) -> None:
        self.used = False  # the function was called
        self._run = run
        self._granted = time.monotonic()
        self._paid: dict[Limit, _Paid] = {}
        self._shortest = math.inf  # the shortest window of the rates that it has paid
        self._places: list[tuple[Places, int, Reserve | None]] = []
        self._spent: dict[Limit, int] = {}
        self._covered: dict[Limit, int] = {}  # how much has been charged, where that is not the estimate

    @classmethod
    def granted(cls, run: PermitOwner, grant: Grant) -> Permit:
        permit = cls(run)
        permit._pay_with(grant)
        if grant.places is not None:
            permit._places.append((grant.places, grant.places.count, None))
        return permit

    @classmethod
    def reserved(cls, run: PermitOwner, needs: list[Need], reserves: list[Reserve]) -> Permit:
        permit = cls(run)
        for n, need in enumerate(needs):
            if (reserve := reserves[n]).charge is not None:
                permit._note_paid(_Paid(reserve.charge, need.cost, reserve))
            if reserve.places is not None:
                permit._places.append((reserve.places, need.places, reserve))
        return permit

    @property
    def holders(self) -> tuple[int, ...]:
        """The numbers under which the database has its places."""
        return tuple(places.number for places, _, _ in self._places)

    @property
    def stale(self) -> bool:
        """Whether it was granted so long ago that a rate may have given the same room to others."""
        return time.monotonic() - self._granted > STALE_SHARE * self._shortest

    async def _renew(self, step: str) -> None:
        """Take the costs again, as soon as the rates have room. The attempt keeps its places and its worker."""
        needs = [Need(limit, paid.cost, 0, paid.charge.window) for limit, paid in self._paid.items() if paid.cost]
        for paid in self._paid.values():
            paid.charge.amount -= paid.cost
            self._amend(paid)
        self._paid, self._shortest = {}, math.inf
        store, asker = self._run.node.limits.store, Asker(self._run.id, step, renews=True)
        while not isinstance(answer := await store.request(asker, needs), Grant):
            await asyncio.sleep(answer.seconds)
        self._pay_with(answer)

    def begin(self) -> None:
        """The function is about to be called. It may have had to wait for a thread, a connection or a write."""
        self.used = True
        delay = time.monotonic() - self._granted
        if delay <= LATEST and delay <= LATE_SHARE * self._shortest:
            return
        for paid in self._paid.values():
            if delay > LATEST or delay > LATE_SHARE * paid.charge.window:
                paid.charge.late = True
                self._amend(paid)

    async def begin_after_wait(self, step: str) -> None:
        if self.stale:
            await self._renew(step)
        self.begin()

    def spend(self, limit: Limit, cost: int) -> None:
        """Any thread may call this. What goes beyond the estimate is charged at once."""
        with _counting:
            spent = self._spent[limit] = self._spent.get(limit, 0) + cost
            paid = self._paid.get(limit)
            if (beyond := spent - self._covered.get(limit, paid.cost if paid else 0)) <= 0:
                return
            self._covered[limit] = spent
        charge(self._run, limit, beyond)

    def settle(self, complete: bool) -> None:
        """Give back what was estimated and not spent. A call that was cut short may not have reported all."""
        if self.used and not (complete and self._spent):
            return
        for limit, paid in self._paid.items():
            with _counting:
                spent = self._spent.get(limit, paid.cost if self.used else 0)
                if spent >= paid.cost:
                    continue
                self._covered[limit] = spent
            paid.charge.amount -= paid.cost - spent
            self._amend(paid)

    def free_places(self) -> None:
        for places, count, reserve in self._places:
            places.count -= count
            if reserve is None or not reserve.open:
                keep_run_until(self._run, self._run.node.limits.store.free(places))

    def _pay_with(self, grant: Grant) -> None:
        self._granted = grant.asked_at
        for charge in grant.charges:
            self._note_paid(_Paid(charge, charge.amount, None))

    def _note_paid(self, paid: _Paid) -> None:
        self._paid[paid.charge.limit] = paid
        self._shortest = min(self._shortest, paid.charge.window)

    def _amend(self, paid: _Paid) -> None:
        if paid.reserve is None or not paid.reserve.open:
            keep_run_until(self._run, self._run.node.limits.store.amend(paid.charge))


def charge(run: PermitOwner, limit: Limit, cost: int) -> None:
    """Take from a rate whether or not it has room. Any thread may call this."""
    limits = run.node.limits
    _on_loop(limits.loop, lambda: keep_run_until(run, limits.overdraw(limit, cost)))


def keep_run_until(run: PermitOwner, stored: asyncio.Future[None]) -> None:
    """Hold back the run's outcome until this change of a limit is stored, so that no reader sees the outcome first."""
    if not run.reported:
        branches = run.branches
        branches.begin_write()
        stored.add_done_callback(lambda _: branches.end_write())


def _on_loop(loop: asyncio.AbstractEventLoop, call: Callable[[], None]) -> None:
    if running_loop() is loop:
        call()
    else:
        with suppress(RuntimeError):  # a thread has outlived its node
            loop.call_soon_threadsafe(call)
