"""Group commit: what arrives while a statement is under way goes together in the next one."""

from __future__ import annotations

import asyncio
import contextvars
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from enum import Enum
from operator import itemgetter
from typing import Any, Final, Generic, TypeVar

from bikesched._base.backoff import grown
from bikesched._base.errors import DatabaseUnavailable, UsageError
from bikesched._base.tasks import spawn
from bikesched._store.held import StillHeld
from bikesched._store.pool import FOREVER, LONGEST_PAUSE, KeyBusy, Pool
from bikesched._store.session import Session

T = TypeVar("T")
R = TypeVar("R")
Entry = tuple[T, asyncio.Future[R], int, float]  # an item, its answer, its weight and its deadline

MAX_ITEMS = 1000
MAX_WEIGHT = 8 * 2**20
BRIEF_WEIGHT = 256 * 2**10
# From this many, the connections get equal shares of the items. Python works on one share while PostgreSQL has the
# other, and a larger share would keep each waiting in turn.
SPLIT_FROM = 24
BRIEF_LOCK = 0.1  # seconds; bikesched's own transactions release a row sooner than this


class Skipped(Enum):
    """What `send` answers for an item that it has left out, as when another transaction has locked its row."""

    SKIPPED = 0


SKIPPED: Final = Skipped.SKIPPED


def pause_after_skips(skips: int) -> float:
    """Seconds until the next try. They grow slowly, since most locks are bikesched's own and last a millisecond."""
    return grown(0.001, 1.25, skips, 0.5)


class Batcher(Generic[T, R]):
    """There is no timer, so a single item is sent at once.

    An item that the database refuses fails alone, and a batch that takes too long is split. An item that is skipped
    is sent again after a pause, and holds no connection meanwhile.

    Attributes:
        while_blocked: Gives a context that lasts from when an item has been skipped for a while until it is through.
    """

    def __init__(
        self,
        pool: Pool,
        send: Callable[[Session, list[T]], Awaitable[Sequence[R | Skipped]]],
        give_up_after: float = FOREVER,
        width: int = 2,
        split_from: int = SPLIT_FROM,
        brief: bool = False,
    ) -> None:
        """`brief`: a light batch takes the database only a moment, and so may use the listener's connection."""
        self.while_blocked: Callable[[T], AbstractAsyncContextManager[object]] | None = None
        self._pool = pool
        self._send = send
        self._give_up_after = give_up_after
        self._width = width
        self._brief = brief
        self._split_from = max(split_from, SPLIT_FROM)
        self._loop = asyncio.get_running_loop()
        self._queue: list[Entry[T, R]] = []
        self._senders: set[asyncio.Task[None]] = set()
        self._resenders: set[asyncio.Task[None]] = set()  # one for each skipped item
        self._under_way = 0  # items
        self._sent_at: dict[int, float] = {}  # for each batch that is under way, by its id()
        self._starting = False
        self._filling: list[Entry[T, R]] | None = None  # a batch that has no connection yet, and can still grow
        self._delivering = asyncio.Lock()

    def submit(self, item: T, weight: int = 0) -> asyncio.Future[R]:
        """Resolves after the commit. `weight` is the item's size in bytes; cancelling withdraws it if not yet sent."""
        future = self._loop.create_future()
        self._queue.append((item, future, weight, time.monotonic() + self._give_up_after))
        if not self._starting and self._filling is None and len(self._senders) < self._width:
            self._add_sender()
        return future

    @property
    def working_since(self) -> float:
        """When the oldest batch that is under way began, on the monotonic clock. Infinite if there is none."""
        return min(self._sent_at.values(), default=math.inf)

    async def close(self, timeout: float) -> None:
        """Send what is queued, for at most that long."""
        deadline = time.monotonic() + timeout
        while self._senders and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._senders, timeout=left)
        for sender in (*self._senders, *self._resenders):
            sender.cancel()
        _fail(self._queue, UsageError("bikesched was stopped before this was sent"))
        self._queue.clear()
        if tasks := self._senders | self._resenders:
            await asyncio.wait(tasks)

    def _add_sender(self) -> None:
        self._starting = True
        # The sender serves all callers, so it must not inherit the context variables of the first one.
        self._senders.add(spawn(self._keep_sending(), contextvars.Context()))

    async def _keep_sending(self) -> None:
        self._starting = False
        try:
            while self._queue:
                taken: list[Entry[T, R]] = []
                self._fill(taken)
                self._filling = batch = taken
                resent = False
                self._sent_at[id(taken)] = time.monotonic()
                while batch := await self._flush(batch, resent):
                    resent = True
                del self._sent_at[id(taken)]
                self._under_way -= len(taken)
                if self._filling is taken:  # it never got a connection
                    self._filling = None
        finally:
            self._senders.discard(asyncio.current_task())

    def _fill(self, batch: list[Entry[T, R]]) -> None:
        """Move items from the queue to the batch, up to its share."""
        count = len(self._queue) + len(batch)
        if count >= self._split_from:
            count = min(count, math.ceil((len(self._queue) + self._under_way) / self._width))
        moved = self._queue[: max(min(count, MAX_ITEMS) - len(batch), 0)]
        if _weight(batch) + _weight(moved) > MAX_WEIGHT:
            moved = _until_full(batch, moved)
        del self._queue[: len(moved)]
        batch += moved
        self._under_way += len(moved)
        if self._queue and not self._starting and len(self._senders) < self._width:
            self._add_sender()

    async def _flush(self, batch: list[Entry[T, R]], resent: bool) -> list[Entry[T, R]]:
        """Send the batch. If its first entry's deadline passes in an outage, returns the entries with time left."""

        async def send(session: Session) -> Sequence[R | Skipped] | None:
            nonlocal batch, resent
            if batch is self._filling:
                self._filling = None
                if self._queue:
                    self._fill(batch)
            resent = session.resent = session.resent or resent
            batch = [entry for entry in batch if not entry[1].done()]
            if session.timeouts and len(batch) > 1:
                return None
            return await self._send(session, list(map(itemgetter(0), batch))) if batch else ()

        brief = self._brief and _weight(batch) <= BRIEF_WEIGHT
        try:
            results = await self._pool.run(send, batch[0][3], brief=brief)
        except asyncio.CancelledError:
            error = DatabaseUnavailable("bikesched was stopped before the database answered; it may have committed")
            _fail(batch, error)
            raise
        except DatabaseUnavailable as error:
            soon = time.monotonic() + LONGEST_PAUSE
            _fail([entry for entry in batch if entry[3] <= soon], error)
            return [entry for entry in batch if entry[3] > soon]
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, UsageError):
                return await self._flush_in_halves(batch, resent)
            if not isinstance(error, KeyBusy) or self._give_up_after < FOREVER:
                _fail(batch, error)
                return []
            results = [SKIPPED]
        if results is None:
            return await self._flush_in_halves(batch, resent)
        await self._deliver(batch, results)
        return []

    async def _flush_in_halves(self, batch: list[Entry[T, R]], resent: bool) -> list[Entry[T, R]]:
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        first, second = await asyncio.gather(*(self._flush(half, resent) for half in halves))
        return first + second

    async def _deliver(self, batch: list[Entry[T, R]], results: Sequence[R | Skipped]) -> None:
        """Deliver one batch at a time.

        Two batches often commit in one flush of the WAL. This way, the next items of the first batch's callers are
        sent before the second batch's callers run.
        """
        async with self._delivering:
            for entry, result in zip(batch, results, strict=True):
                if (future := entry[1]).done():
                    continue
                if result is not SKIPPED:
                    future.set_result(result)
                elif isinstance(future, _Retry):
                    future.set_result(SKIPPED)
                else:
                    self._start_resending(entry)
            self._starting = True  # start no new sender: this one takes what the woken callers submit
            try:
                await asyncio.sleep(0)
            finally:
                self._starting = False

    def _start_resending(self, entry: Entry[T, R]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._resenders.discard(task)
            _fail([entry], UsageError("bikesched was stopped before this was sent"))

        task = spawn(self._resend(entry), contextvars.Context())
        self._resenders.add(task)
        task.add_done_callback(ended)
        entry[1].add_done_callback(lambda _: task.cancel())

    async def _resend(self, entry: Entry[T, R]) -> None:
        item, future, weight, deadline = entry
        result: R | Skipped = SKIPPED
        skips, since, while_blocked = 0, time.monotonic(), self.while_blocked
        try:
            async with AsyncExitStack() as blocked:
                while result is SKIPPED:
                    if (now := time.monotonic()) > deadline:
                        raise StillHeld("the job is locked by another transaction that is still open")
                    if while_blocked is not None and now - since > BRIEF_LOCK:
                        await blocked.enter_async_context(while_blocked(item))
                        while_blocked = None
                    await asyncio.sleep(pause_after_skips(skips))
                    skips += 1
                    retry = _Retry(loop=self._loop)
                    self._queue.append((item, retry, weight, deadline))
                    if not self._senders:  # a second sender might meet the first one's lock again
                        self._add_sender()
                    result = await retry
        except Exception as error:
            _fail([entry], error)
        else:
            if not future.done():
                future.set_result(result)


class _Retry(asyncio.Future[Any]):
    """The answer to one more try at a skipped item, which may be `SKIPPED` again."""


def _weight(entries: list[Entry[T, R]]) -> int:
    return sum(map(itemgetter(2), entries))


def _until_full(batch: list[Entry[T, R]], entries: list[Entry[T, R]]) -> list[Entry[T, R]]:
    """The first entries that the batch has room for. A huge one goes alone, so that small ones do not wait for it."""
    total = _weight(batch)
    for n, (_, _, weight, _) in enumerate(entries):
        if total > MAX_WEIGHT or (weight > MAX_WEIGHT and (batch or n)):
            return entries[:n]
        total += weight
    return entries


def _fail(entries: Iterable[Entry[T, R]], error: Exception) -> None:
    for _, future, _, _ in entries:
        if not future.done():
            future.set_exception(error)
