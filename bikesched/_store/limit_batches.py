"""What a node asks of limits and gets from them, and how a batch of that is written for the database."""

from __future__ import annotations

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import count
from typing import Literal, NamedTuple
from uuid import UUID

from pydantic_core import to_json

from bikesched._model.shared_limits import Declaration, Limit, Need


@dataclass(slots=True, eq=False)
class Charge:
    """An entry in a rate's window. Change `amount` or set `late`, and have `LimitStore.amend` store that."""

    limit: Limit
    amount: int
    stored: int
    at: datetime | None
    window: float  # the rate's, in seconds
    late: bool = False  # the calls were made after `at`, so the entry must move to the present


@dataclass(slots=True, eq=False)
class Places:
    """What one request holds of its limits' concurrency. `count` only falls, and at 0 all are free."""

    number: int
    limits: list[Limit]
    count: int


@dataclass(slots=True)
class Grant:
    charges: list[Charge]
    places: Places | None
    asked_at: float  # on the monotonic clock; its charges are dated no earlier


class Refusal(NamedTuple):
    """See `bikesched_request_shares` for the first three verdicts.

    `locked`: another transaction holds a row that the request needs. `outdated`: see `LimitStore.adapt`.
    """

    verdict: Literal["wait", "soon", "unfit", "locked", "outdated"]
    seconds: float


class Asker(NamedTuple):
    job: UUID
    step: str
    share: str | None = None  # the group of a fair handler, which takes turns with others
    renews: bool = False  # see `bikesched_renew_shares`
    adapted: bool = False  # see `LimitStore.adapt`


class Request(NamedTuple):
    number: int
    asker: Asker | None  # None for a reserve
    needs: list[Need]
    answer: asyncio.Future[Grant | Refusal]


@dataclass(slots=True)
class Batch:
    stored: asyncio.Future[None]
    requests: list[Request] = field(default_factory=list)
    places: set[Places] = field(default_factory=set)
    charges: set[Charge] = field(default_factory=set)
    overdrafts: dict[Limit, int] = field(default_factory=dict)
    pauses: list[tuple[Limit, float | datetime]] = field(default_factory=list)
    audit: bool = False
    resent: bool = False  # an earlier try may have committed

    def parts(self) -> list[Batch]:
        """A batch for each set of limits that this one concerns. Those with pauses come first."""
        parts: dict[frozenset[Limit], Batch] = defaultdict(lambda: Batch(self.stored, resent=self.resent))
        for pause in self.pauses:
            parts[frozenset(pause[:1])].pauses.append(pause)
        for limit, amount in self.overdrafts.items():
            parts[frozenset([limit])].overdrafts[limit] = amount
        for charge in self.charges:
            parts[frozenset([charge.limit])].charges.add(charge)
        for places in self.places:
            parts[frozenset(places.limits)].places.add(places)
        for request in self.requests:
            parts[frozenset(need.limit for need in request.needs)].requests.append(request)
        if self.audit:
            parts[frozenset()].audit = True
        return list(parts.values())


class Statement:
    """A batch as `bikesched_use_limits` takes it. It is fixed before the first try, since steps go on."""

    def __init__(self, batch: Batch, numbers: count[int]) -> None:
        self._positions: dict[Limit, int] = {}
        position = self._position
        self.requests = [request for request in batch.requests if not request.answer.done()]
        self.freed = {places.number for places in batch.places if not places.count}
        self.amended: list[tuple[Charge, int, int | None]] = []  # with its new amount, and its number if it moves
        self._holds = [{"holder": places.number, "places": places.count} for places in batch.places]
        for limit in (limit for places in batch.places for limit in places.limits):
            position(limit)
        self._charges: list[object] = [
            {"budget": position(limit), "amount": amount} for limit, amount in batch.overdrafts.items()
        ]
        self._refunds: list[object] = []
        for charge in batch.charges:
            budget, number = position(charge.limit), next(numbers) if charge.late else None
            refund = charge.stored if charge.late else charge.stored - charge.amount
            self._refunds.append({"budget": budget, "at": charge.at, "amount": refund})
            if charge.late:
                self._charges.append({"budget": budget, "amount": charge.amount, "holder": number})
            self.amended.append((charge, charge.amount, number))
            charge.late = False
        self._pauses = [
            {"budget": position(limit), "at" if isinstance(until, datetime) else "delay": until}
            for limit, until in batch.pauses
        ]
        self._asked = [
            {
                "holder": request.number,
                "budgets": [position(need.limit) for need in request.needs],
                "costs": [need.cost for need in request.needs],
                "places": [need.places for need in request.needs],
                **(request.asker._asdict() if request.asker else {}),
            }
            for request in self.requests
        ]

    def arguments(self, resent: bool) -> list[str]:
        """If an earlier try has committed, a second charge only wastes room, but a second refund would overfill."""
        holds, refunds = self._holds, self._refunds
        if resent:
            holds, refunds = holds + [{"holder": request.number, "places": 0} for request in self.requests], []
        used = [(limit.name, limit.key) for limit in self._positions]
        declared = {limit._declaration for limit in self._positions}
        parts = used, holds, refunds, self._charges, self._pauses, self._asked
        return [declared_json(declared), *(to_json(part).decode() for part in parts)]

    def _position(self, limit: Limit) -> int:
        return self._positions.setdefault(limit, len(self._positions) + 1)


def declared_json(declarations: Iterable[Declaration]) -> str:
    return json.dumps([asdict(each) for each in declarations], ensure_ascii=False)
