"""Group commit: what arrives while a statement is under way goes together in the next one."""

from __future__ import annotations

import asyncio
import contextvars
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Generic, TypeVar

from bikesched._base.errors import DatabaseUnavailable, UsageError
from bikesched._base.tasks import spawn
from bikesched._store.pool import FOREVER, LONGEST_PAUSE, Pool
from bikesched._store.session import Session

T = TypeVar("T")
R = TypeVar("R")
Entry = tuple[T, asyncio.Future[R], int, float]  # an item, its answer, its weight and its deadline

MAX_ITEMS = 1000
MAX_WEIGHT = 8 * 2**20
# From this many, the connections get equal shares of the items. Python works on one share while PostgreSQL has the
# other, and a larger share would keep each waiting in turn.
SPLIT_FROM = 24


class Batcher(Generic[T, R]):
    """There is no timer, so a single item is sent at once. An item that the database refuses fails alone."""

    def __init__(
        self,
        pool: Pool,
        send: Callable[[Session, list[T]], Awaitable[Sequence[R]]],
        give_up_after: float = FOREVER,
        width: int = 2,
        split_from: int = SPLIT_FROM,
    ) -> None:
        self._pool = pool
        self._send = send
        self._give_up_after = give_up_after
        self._width = width
        self._split_from = max(split_from, SPLIT_FROM)
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Entry[T, R]] = deque()
        self._senders: set[asyncio.Task[None]] = set()
        self._under_way = 0  # items
        self._starting = False
        self._delivering = asyncio.Lock()

    def submit(self, item: T, weight: int = 0) -> asyncio.Future[R]:
        """Resolves after the commit. `weight` is the item's size in bytes; cancelling withdraws it if not yet sent."""
        future = self._loop.create_future()
        self._queue.append((item, future, weight, time.monotonic() + self._give_up_after))
        if not self._starting and len(self._senders) < self._width:
            self._add_sender()
        return future

    async def close(self, timeout: float) -> None:
        """Send what is queued, for at most that long."""
        deadline = time.monotonic() + timeout
        while self._senders and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._senders, timeout=left)
        for sender in self._senders:
            sender.cancel()
        _fail(self._queue, UsageError("bikesched was stopped before this was sent"))
        self._queue.clear()
        if self._senders:
            await asyncio.wait(self._senders)

    def _add_sender(self) -> None:
        self._starting = True
        # The sender serves all callers, so it must not inherit the context variables of the first one.
        self._senders.add(spawn(self._keep_sending(), contextvars.Context()))

    async def _keep_sending(self) -> None:
        self._starting = False
        try:
            while self._queue:
                batch, resent = self._take(), False
                self._under_way += (count := len(batch))
                while batch := await self._flush(batch, resent):
                    resent = True
                self._under_way -= count
        finally:
            self._senders.discard(asyncio.current_task())

    def _take(self) -> list[Entry[T, R]]:
        count = len(self._queue)
        if count >= self._split_from:
            count = min(count, math.ceil((count + self._under_way) / self._width))
        batch, total = [], 0
        for _ in range(min(count, MAX_ITEMS)):
            batch.append(entry := self._queue.popleft())
            if (total := total + entry[2]) > MAX_WEIGHT:
                break
        if self._queue and not self._starting and len(self._senders) < self._width:
            self._add_sender()
        return batch

    async def _flush(self, batch: list[Entry[T, R]], resent: bool) -> list[Entry[T, R]]:
        """Send the batch. If its first entry's deadline passes in an outage, returns the entries with time left."""

        async def send(session: Session) -> Sequence[R]:
            nonlocal batch, resent
            resent = session.resent = session.resent or resent
            batch = [entry for entry in batch if not entry[1].done()]
            return await self._send(session, [entry[0] for entry in batch]) if batch else ()

        try:
            results = await self._pool.run(send, batch[0][3])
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
                halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
                first, second = await asyncio.gather(*(self._flush(half, resent) for half in halves))
                return first + second
            _fail(batch, error)
        else:
            await self._deliver(batch, results)
        return []

    async def _deliver(self, batch: list[Entry[T, R]], results: Sequence[R]) -> None:
        """Deliver one batch at a time.

        Two batches often commit in one flush of the WAL. This way, the next items of the first batch's callers are
        sent before the second batch's callers run.
        """
        async with self._delivering:
            for (_, future, _, _), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
            self._starting = True  # start no new sender: this one takes what the woken callers submit
            try:
                await asyncio.sleep(0)
            finally:
                self._starting = False


def _fail(entries: Iterable[Entry[T, R]], error: Exception) -> None:
    for _, future, _, _ in entries:
        if not future.done():
            future.set_exception(error)
