"""Limits that steps share across all nodes and names, and the exception that passes on a provider's "later"."""

from __future__ import annotations

import gc
import math
import threading
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from datetime import datetime, timedelta
from weakref import WeakValueDictionary

from bikesched._base import arguments as check
from bikesched._base.arguments import MAX_INT, Duration, Key, wrong_type
from bikesched._base.errors import BikeschedError, InvalidArgument
from bikesched._base.odd_exceptions import is_a
from bikesched._model.limits import Rate


@dataclass(frozen=True)
class Declaration:
    """What all the copies of a limit have in common. The fields are columns of `bikesched_limits`."""

    name: str
    rate_count: int | None
    rate_per: float | None
    concurrency: int | None

    def __str__(self) -> str:
        rate = [f"rate=Rate({self.rate_count}, per={self.rate_per:g})"] if self.rate_count else []
        return " and ".join(rate + ([f"concurrency={self.concurrency}"] if self.concurrency else []))


_declared: WeakValueDictionary[str, Declaration] = WeakValueDictionary()
_declaring = threading.RLock()


def declarations() -> list[Declaration]:
    """Those of all the limits that exist in this process."""
    with _declaring:
        return list(_declared.values())


def _declare(new: Declaration) -> Declaration:
    with _declaring:
        if _declared.get(new.name, new) != new:
            gc.collect()  # one that nothing refers to any more, as from an earlier test, is no conflict
        if (known := _declared.setdefault(new.name, new)) != new:
            raise InvalidArgument(f"it is already declared with {known}, and now with {new}. Declare it once")
        return known


class Limit:
    """A budget that steps share, across all nodes, names and steps. Pass it to a step as `limits=`.

    Args:
        name: Limits of one name are the same limit.
        rate: The most that the attempts in any window may cost together.
        concurrency: How many attempts may run at once. Without a `rate`, an attempt takes as many places as it costs.

    Attributes:
        key: What `of` was given, as text.
    """

    __slots__ = ("_declaration", "_key")

    def __init__(self, name: str, *, rate: Rate | None = None, concurrency: int | None = None) -> None:
        name = check.name_of(name, "a limit's name")
        try:
            if not isinstance(rate, Rate | None):
                raise wrong_type("rate", "a Rate, such as Rate(100, per=60)", rate)
            if rate is None and concurrency is None:
                raise InvalidArgument("give it a rate, a concurrency or both")
            count, per = (rate.count, check.seconds(rate.per, "per")) if rate else (None, None)
            places = check.optional_integer(concurrency, "concurrency")
            self._declaration = _declare(Declaration(name, count, per, places))
        except InvalidArgument as error:
            error.args = (f"limit {name!r}: {error}",)
            raise
        self._key: str | None = None

    @property
    def name(self) -> str:
        return self._declaration.name

    @property
    def key(self) -> str | None:
        return self._key

    @property
    def rate(self) -> Rate | None:
        count, per = self._declaration.rate_count, self._declaration.rate_per
        return Rate(count, per) if count and per else None

    @property
    def concurrency(self) -> int | None:
        return self._declaration.concurrency

    def of(self, key: Key) -> Limit:
        """An independent copy for one tenant, account or host. It needs no creating, and leaves nothing behind."""
        if self._key is not None:
            raise InvalidArgument(f"{self} has a key already. Join the parts into one key")
        keyed = copy(self)
        keyed._key = check.key_of(key, f"the key of {self}")
        return keyed

    def __copy__(self) -> Limit:
        same = object.__new__(Limit)
        same._declaration, same._key = self._declaration, self._key
        return same

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Limit) and (self._declaration.name, self._key) == (other._declaration.name, other._key)

    def __hash__(self) -> int:
        return hash((self._declaration.name, self._key))

    def __str__(self) -> str:
        return f"limit {self.name!r}" + ("" if self._key is None else f" of {self._key!r}")

    def __repr__(self) -> str:
        return f"<{self}, with {self._declaration}>"


StepLimits = Limit | Mapping[Limit, float] | list[Limit] | tuple[Limit, ...]


@dataclass(slots=True)
class Need:
    """What one attempt takes of a limit: a `cost` of its rate, and `places` of its concurrency."""

    limit: Limit
    cost: int
    places: int
    window: float = 0  # seconds of the rate, which during a deploy this process may not declare itself
    impossible: bool = False  # it has been found to fit no node's declaration of the limit

    @property
    def amount(self) -> int:
        """The cost as the step gave it."""
        return self.places if self.limit._declaration.rate_count is None else self.cost

    @property
    def too_large(self) -> bool:
        """For the limit as this process declares it. During a deploy, another declaration may be in force."""
        declared = self.limit._declaration
        return self.cost > (declared.rate_count or 0) or self.places > (declared.concurrency or 0)


def limit_of(value: object, argument: str) -> Limit:
    if not isinstance(value, Limit):
        raise wrong_type(argument, "a Limit", value)
    return value


def cost_of(value: object, limit: Limit) -> int:
    """Rounded up, since estimates are often quotients."""
    if type(value) is int and 0 <= value <= MAX_INT:
        return value
    cost = check.number(value, f"the cost for {limit}")
    if not 0 <= cost <= MAX_INT:
        raise InvalidArgument(f"the cost for {limit} must be from 0 to {MAX_INT:,}, not {cost}")
    return math.ceil(cost)


def needs_of(limits: object, argument: str = "limits") -> list[Need] | None:
    """What a step's `limits=` asks for. None if that is nothing."""
    if isinstance(limits, Limit):
        return [need_of(limits, 1, limits._declaration)]
    if isinstance(limits, list | tuple | set | frozenset):
        limits = {limit_of(limit, f"each of {argument}"): 1 for limit in limits}
    if not isinstance(limits, Mapping):
        raise wrong_type(argument, "a Limit, a list of them, or a dict from each Limit to its cost", limits)
    costs = ((limit_of(limit, f"each key of {argument}"), cost) for limit, cost in limits.items())
    return [need_of(limit, cost_of(cost, limit), limit._declaration) for limit, cost in costs] or None


def need_of(limit: Limit, cost: int, declared: Declaration) -> Need:
    if declared.rate_count is None:
        return Need(limit, 0, cost)
    return Need(limit, cost, 0 if declared.concurrency is None else 1, declared.rate_per or 0)


class RetryAfter(BikeschedError):
    """Raise this in a step or a handler to try again after a duration, or at a moment.

    It uses no attempt, until they have come in a row for a day.

    Args:
        after: A duration or an aware datetime. One in the past means at once.
        pause: A limit that gives no step any room until then, on any node.
    """

    def __init__(self, after: Duration | datetime, *, pause: Limit | None = None) -> None:
        length = after.total_seconds() if isinstance(after, timedelta) else after
        past = isinstance(length, int | float) and length < 0
        self.after = 0.0 if past else check.seconds_or_moment(after, "RetryAfter's duration")
        self.pause = None if pause is None else limit_of(pause, "pause")
        super().__init__(self.after)

    def __str__(self) -> str:
        when = f"at {self.after.isoformat()}" if isinstance(self.after, datetime) else f"in {self.after:g} s"
        return f"try again {when}" + ("" if self.pause is None else f", and pause {self.pause} until then")


def may_recur(error: BaseException) -> bool:
    """Whether a replay may meet this error again. Most of bikesched's own come from a step's record."""
    return is_a(error, BikeschedError) and not is_a(error, RetryAfter)
