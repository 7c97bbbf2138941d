"""How often, and how soon, a failed job or step is tried again."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

from bikesched._base.arguments import Duration, integer, seconds, wrong_type
from bikesched._base.backoff import grown
from bikesched._base.errors import InvalidArgument


@dataclass(frozen=True, slots=True)
class Retry:
    """A retry policy with exponential backoff.

    Attributes:
        attempts: How many tries in all, the first included.
        delay: The pause after the first failure.
        factor: What each further failure multiplies the pause by.
        max_delay: The longest pause.
        jitter: The share by which a pause varies at random, either way.
        give_up_on: Exception types that are never retried.
    """

    attempts: int = 10
    delay: Duration = 1
    factor: float = 3
    max_delay: Duration = 3600
    jitter: float = 0.1
    give_up_on: tuple[type[BaseException], ...] = ()

    def __post_init__(self) -> None:
        integer(self.attempts, "attempts")
        seconds(self.delay, "delay")
        seconds(self.max_delay, "max_delay")
        if not isinstance(self.factor, int | float) or not 1 <= self.factor < math.inf:
            raise InvalidArgument(f"factor must be a number, 1 or more, not {self.factor!r}")
        if not isinstance(self.jitter, int | float) or not 0 <= self.jitter <= 1:
            raise InvalidArgument(f"jitter must be a number from 0 to 1, not {self.jitter!r}")
        kinds = tuple(self.give_up_on) if isinstance(self.give_up_on, tuple | list | set) else (self.give_up_on,)
        for kind in kinds:
            if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                raise wrong_type("each of give_up_on", "an exception class", kind)
        object.__setattr__(self, "give_up_on", kinds)

    def pause_after(self, attempt: int) -> float:
        """Seconds to wait after that attempt has failed."""
        longest = seconds(self.max_delay, "max_delay")
        pause = grown(seconds(self.delay, "delay"), self.factor, attempt - 1, longest)
        return min(pause * (1 + random.uniform(-self.jitter, self.jitter)), longest)


def policy_of(value: object) -> Retry:
    if not isinstance(value, Retry):
        raise wrong_type("retry", "a Retry, such as Retry(attempts=3)", value)
    return value
