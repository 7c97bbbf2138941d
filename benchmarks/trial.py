"""One measurement of one system: the load that it applies, and the database's count of what was done."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

import asyncpg

from benchmarks import systems
from benchmarks.process import Process, Send, started
from benchmarks.server import settle
from benchmarks.systems.base import CONNECTIONS, Kind, Probe, System

T = TypeVar("T")

BATCH = 1_000
TIMEOUT = 120  # seconds


class WrongResult(Exception):
    """The system did not do the work that it was given."""


async def call_each(
    call: Callable[[T], Awaitable[object]], items: Iterable[T], *, callers: int, seconds: float = math.inf
) -> int:
    """Share out the items among concurrent callers until they or the time run out. Return how many were taken."""
    remaining = iter(items)
    deadline = time.monotonic() + seconds
    calls = 0

    async def caller() -> None:
        nonlocal calls
        for item in remaining:
            await call(item)
            calls += 1
            if time.monotonic() > deadline:
                return

    await asyncio.gather(*(caller() for _ in range(callers)))
    return calls


@dataclass
class Trial:
    """What a workload is given."""

    name: str
    system: System
    database: "asyncpg.Connection[asyncpg.Record]"
    size: int
    seconds: float  # how long a workload that is measured by time goes on

    async def count(self, query: str) -> int:
        return await self.system.count(self.database, query)

    async def expect(self, query: str, expected: int) -> None:
        """Fail unless the database counts exactly so many jobs."""
        if (found := await self.count(query)) != expected:
            raise WrongResult(f"{found} instead of {expected} from {query}")

    async def store(self) -> None:
        """Store `size` jobs the quickest way, and let the server settle."""
        numbers = range(self.size)
        if self.system.has_bulk:
            batches = (numbers[start : start + BATCH] for start in numbers[::BATCH])
            await call_each(self.system.schedule_many, batches, callers=2)
        else:
            await call_each(self.system.schedule, numbers, callers=CONNECTIONS)
        await self.expect(self.system.stored_sql, self.size)
        await self.expect(self.system.succeeded_sql, 0)
        await settle(self.database)

    async def handlers_finished(self, count: int) -> None:
        """Wait for the handlers in this process, without loading the database with queries."""
        async with asyncio.timeout(TIMEOUT):
            while self.system.probe.finished < count:
                self.check()
                await asyncio.sleep(0.002)

    async def counted(self, query: str, expected: int, *, every: float = 0.002) -> float:
        """Wait until the database counts so many jobs, and return the time that the last query was sent."""
        async with asyncio.timeout(TIMEOUT):
            while True:
                asked_at = time.monotonic()
                if (found := await self.count(query)) == expected:
                    return asked_at
                if found > expected:
                    raise WrongResult(f"{found} instead of {expected} from {query}")
                self.check()
                await asyncio.sleep(every)

    @asynccontextmanager
    async def other_worker(self, *, item_pause: float = 0) -> AsyncIterator[Process]:
        """A worker in another process. It sends the time at which each plain job starts or a message arrives."""
        with started(_work, self.name, self.system.dsn, self.system.kind, item_pause) as worker:
            await worker.receive()
            yield worker

    def check(self) -> None:
        """Fail if a handler saw something wrong."""
        if faults := self.system.probe.faults:
            raise WrongResult(faults[0])


async def _work(send: Send, name: str, dsn: str, kind: Kind, item_pause: float) -> None:
    probe = Probe()
    probe.on_plain = send
    probe.on_message = lambda number, turn: send(time.monotonic())
    probe.item_pause = item_pause
    system = systems.load(name)(dsn, kind, probe)
    await system.connect()
    await system.work()
    send("ready")
    while not probe.faults:
        await asyncio.sleep(1)
    raise WrongResult(probe.faults[0])
