"""How every loop that retries counts its failures, backs off, and says why in the log and in `health()`."""

from __future__ import annotations

import asyncio
import logging
import time

from bikesched._base.backoff import Backoff
from bikesched._base.errors import BikeschedError

logger = logging.getLogger("bikesched")

UNHEALTHY_AFTER = 1.0  # seconds of failing; a connection that is replaced at once is no reason to fail a probe


def error_text(error: BaseException) -> str:
    """Never blank: `MemoryError` and `TimeoutError`, among others, often have no message."""
    name, message = type(error).__name__, str(error).strip()
    if not message:
        return name
    return message if isinstance(error, BikeschedError) else f"{name}: {message}"


class FailingLoops:
    """The loops of one node whose last try has failed. Any thread may use it."""

    def __init__(self) -> None:
        self.loops: dict[str, dict[Retries, None]] = {}  # by what they try to do, oldest first

    def oldest(self, what: str) -> Retries | None:
        """Of the loops that fail at the same thing, as in an outage, only this one is reported."""
        return next(iter(self.loops.get(what, ())), None)

    def reasons(self, failing_for: float = UNHEALTHY_AFTER) -> list[str]:
        since = time.monotonic() - failing_for
        oldest = [loop for loops in list(self.loops.values()) for loop in list(loops)[:1]]  # copied against threads
        return [str(loop) for loop in oldest if loop.since <= since]


class Retries:
    """The failures in a row of one loop. Wrap the loop in `with`, so that it is forgotten however it ends.

    Attributes:
        since: When the first of them happened, on the monotonic clock.
    """

    __slots__ = ("_backoff", "_failing", "_reason", "_what", "since")

    def __init__(self, failing: FailingLoops, what: str, first_pause: float, longest_pause: float) -> None:
        """`what` completes the sentence "cannot ..."."""
        self.since = 0.0
        self._failing = failing
        self._what = what
        self._reason = ""
        self._backoff = Backoff(first_pause, longest_pause)

    def __str__(self) -> str:
        return f"cannot {self._what} (failure {self._backoff.failures} in a row): {self._reason}"

    def __enter__(self) -> Retries:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._forget()

    def failed(self, error: BaseException) -> float:
        """Count a failure, and return the seconds to wait. Failures 1, 2, 4, 8 and so on are logged."""
        pause, count, self._reason = self._backoff.next(), self._backoff.failures, error_text(error)
        if count == 1:
            self.since = time.monotonic()
            self._failing.loops.setdefault(self._what, {})[self] = None
        if count.bit_count() == 1 and self._failing.oldest(self._what) is self:
            unexpected = count == 1 and not isinstance(error, BikeschedError | OSError)
            logger.warning("%s; trying again", str(self), exc_info=error if unexpected else None)
        return pause

    async def wait_after(self, error: BaseException) -> None:
        await asyncio.sleep(self.failed(error))

    def succeeded(self) -> None:
        if self._backoff.failures:
            self._forget()
            if self._failing.oldest(self._what) is None:
                logger.info("can %s again", self._what)

    def _forget(self) -> None:
        if self._backoff.failures:
            self._backoff.reset()
            del self._failing.loops[self._what][self]
