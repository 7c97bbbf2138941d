"""Following streams. One statement serves all of a node's readers, and those at the same position share a page.

A reader asks for one page at a time. So a slow one has asked for nothing, and nothing is read or kept for it.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from uuid import UUID

from bikesched._base.errors import BikeschedError, JobNotFound, UsageError
from bikesched._node.services.answering import AnsweringService
from bikesched._store.pool import Pool
from bikesched._store.streams import StreamPage, read_streams

BATCH = 1000
FAST_POLL = 0.05  # seconds, while notifications do not arrive
POLL_SHARE = 0.2  # the most of its time that a node spends on polling, however many streams it follows
FIRST_RECHECK = 0.01

Waiter = asyncio.Future[StreamPage | BikeschedError]


@dataclass(slots=True, eq=False)
class Feed:
    """The readers of one stream of one job.

    Attributes:
        waiters: By the position after which they want to read.
        last: The stream's last position when it was last read, unless the job has ended or may have changed it since.
        changes: Counts the signs of a change, to tell whether one came during a read.
        recheck: Seconds until it is read again unasked. A write that began before the job was flagged for
            notifications sends none, so at first this is short.
    """

    job_id: UUID
    name: str
    readers: int = 0
    waiters: dict[int, dict[Waiter, None]] = field(default_factory=dict)
    last: int | None = None
    changes: int = 0
    recheck: float = FIRST_RECHECK
    timer: asyncio.TimerHandle | None = None


class Feeds(AnsweringService):
    purpose = "read streams"

    def __init__(self, pool: Pool, poll_interval: Callable[[], float | None]) -> None:
        """`poll_interval` gives None while notifications do not arrive."""
        super().__init__()
        self.by_job: dict[UUID, dict[str, Feed]] = {}
        self.readers = 0
        self._pool = pool
        self._poll_interval = poll_interval
        self._stale: dict[Feed, None] = {}
        self._polled_at = -math.inf
        self._poll_took = 0.0
        self._closed: BikeschedError | None = None

    @contextmanager
    def following(self, job_id: UUID, name: str) -> Iterator[Feed]:
        feeds = self.by_job.setdefault(job_id, {})
        feed = feeds.get(name) or feeds.setdefault(name, Feed(job_id, name))
        feed.readers += 1
        self.readers += 1
        try:
            yield feed
        finally:
            feed.readers -= 1
            self.readers -= 1
            if not feed.readers:
                del feeds[name]
                if not feeds:
                    del self.by_job[job_id]
                if feed.timer is not None:
                    feed.timer.cancel()

    async def page(self, feed: Feed, after: int) -> StreamPage:
        """Waits until the stream's last position is another than `after`, or the job has ended."""
        if self._closed is not None:
            raise self._closed
        waiter: Waiter = self._loop.create_future()
        feed.waiters.setdefault(after, {})[waiter] = None
        if after != feed.last:
            self._stale[feed] = None
            self.wake()
        try:
            page = await waiter
        except asyncio.CancelledError:
            if waiter in (waiters := feed.waiters.get(after, {})):
                del waiters[waiter]
                if not waiters:
                    del feed.waiters[after]
            raise
        if isinstance(page, BikeschedError):
            raise page
        return page

    def check(self, job_ids: Iterable[UUID]) -> None:
        """These jobs may have emitted or ended."""
        for job_id in job_ids if self.readers else ():
            for feed in self.by_job.get(job_id, {}).values():
                self._changed(feed)

    def check_all(self) -> None:
        self.check(self.by_job)

    def close(self) -> None:
        self._closed = UsageError("bikesched was stopped while this read a stream")
        for feeds in self.by_job.values():
            for feed in feeds.values():
                for after in list(feed.waiters):
                    _answer(feed, after, self._closed)

    async def work(self) -> float | None:
        began = self._loop.time()
        if polls := began >= self._next_poll():
            self.check_all()
        stale, self._stale = self._stale, {}
        wanted = [(feed, after) for feed in stale for after in feed.waiters if after != feed.last]
        try:
            while wanted:
                del wanted[: await self._read(wanted[:BATCH])]
        finally:
            self._stale.update((feed, None) for feed, _ in wanted)
        if polls:
            self._polled_at, self._poll_took = began, self._loop.time() - began
        return self._next_poll() - self._loop.time() if self.by_job else None

    def _next_poll(self) -> float:
        return self._polled_at + max(self._poll_interval() or FAST_POLL, min(self._poll_took / POLL_SHARE, 5))

    def _changed(self, feed: Feed) -> None:
        feed.last = None
        feed.changes += 1
        if feed.waiters:
            self._stale[feed] = None
            self.wake()

    async def _read(self, wanted: list[tuple[Feed, int]]) -> int:
        """Returns how many of them the answer covered."""
        keys = [(feed.job_id, feed.name, after) for feed, after in wanted]
        changes = [feed.changes for feed, _ in wanted]
        # A reader who comes during the statement must not be told of an end or a position that was read before it came.
        asked = [list(feed.waiters.get(after, ())) for feed, after in wanted]
        pages = await self._pool.run(lambda session: read_streams(session, keys))
        for (feed, after), before, waiters, page in zip(wanted, changes, asked, pages, strict=False):
            current = page.ended is False and not page.blocked and feed.changes == before
            feed.last = page.last if current else None
            if page.ended is None:
                _answer(feed, after, JobNotFound(feed.job_id), waiters)
            elif page.blocked:
                self._recheck(feed, soon=True)
            elif page.ended or page.last < after:
                _answer(feed, after, page, waiters)
            else:
                if page.last > after:
                    _answer(feed, after, page)
                self._recheck(feed, soon=not page.watched)
        return len(pages)

    def _recheck(self, feed: Feed, soon: bool) -> None:
        def due() -> None:
            feed.timer = None
            self._changed(feed)

        if feed.timer is None and feed.readers and (soon or feed.recheck < (self._poll_interval() or 0)):
            feed.timer = self._loop.call_later(min(feed.recheck, 0.5) if soon else feed.recheck, due)
            feed.recheck = min(feed.recheck * 3, 3600)


def _answer(feed: Feed, after: int, page: StreamPage | BikeschedError, only: Iterable[Waiter] | None = None) -> None:
    waiters = feed.waiters.get(after, {})
    for waiter in list(waiters) if only is None else only:
        waiters.pop(waiter, None)
        if not waiter.done():
            waiter.set_result(page)
    if not waiters:
        feed.waiters.pop(after, None)
