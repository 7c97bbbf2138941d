"""The other ways in: a caller's connection, SQLAlchemy, the blocking face, metrics and the test harness."""

import asyncio
import itertools
import statistics
import time

from prometheus_client import CollectorRegistry
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from benchmarks.server import connected
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import PLAIN, rate_of, work_off_rate
from benchmarks.systems.bikesched import payload
from bikesched import Bikesched

ROUNDS = 3


async def callers(dsn: str, scale: float) -> list[Figure]:
    """One caller at a time, each call committed."""
    engine = create_async_engine(dsn.replace("postgresql://", "postgresql+asyncpg://"))
    sessions, seconds, blocking = async_sessionmaker(engine), scale, Bikesched(dsn, work=False)
    async with Bikesched(dsn, work=False) as node, connected(dsn) as connection:

        async def in_transaction(number: int) -> None:
            async with connection.transaction():
                await node.schedule(PLAIN, payload(number), connection=connection)

        async def in_session(number: int) -> None:
            async with sessions.begin() as session:
                await node.schedule(PLAIN, payload(number), connection=session)

        def blocking_rate(face: Bikesched) -> float:
            began, calls = time.monotonic(), 0
            while time.monotonic() - began < seconds:
                face.sync.schedule(PLAIN, payload(calls := calls + 1))
            return calls / (time.monotonic() - began)

        ways = {
            "`schedule`": lambda: rate_of(lambda n: node.schedule(PLAIN, payload(n)), itertools.count(), 1, seconds),
            "In an asyncpg transaction": lambda: rate_of(in_transaction, itertools.count(), 1, seconds),
            "In a SQLAlchemy session": lambda: rate_of(in_session, itertools.count(), 1, seconds),
            "`sync.schedule` from a thread of a started app": lambda: asyncio.to_thread(blocking_rate, node),
            "`sync.schedule` by itself": lambda: asyncio.to_thread(blocking_rate, blocking),
            "`publish`": lambda: rate_of(lambda n: node.publish("event", n), itertools.count(), 1, seconds),
        }
        rounds = [[await way() for way in ways.values()] for _ in range(ROUNDS)]
    plain, *others = map(statistics.median, zip(*rounds, strict=True))
    titles = list(ways)
    return [Figure(titles[0], plain, "/s")] + [
        Figure(title, rate, "/s", at_least=plain / 2) for title, rate in zip(titles[1:], others, strict=True)
    ]


MEASUREMENTS = [callers]
