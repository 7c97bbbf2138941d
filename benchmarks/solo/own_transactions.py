"""What a call with `connection=` costs an application that commits on several connections, on a slow disk."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg

from benchmarks.process import Send, started
from benchmarks.server import slow_down_flushes
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import UPKEEP_CYCLE, rate_of, transactions_per_second
from benchmarks.systems.base import TEXT
from bikesched import Bikesched, Job

ROUNDS = 3
INSERT = "INSERT INTO orders (text) VALUES ($1)"


async def own_transactions(dsn: str, scale: float) -> list[Figure]:
    """With 16 connections and a 2 ms flush, which takes all the CPU of a small machine."""
    return await _commits_kept(dsn, scale, connections=16, flush=0.002)


async def own_transactions_spare_cpu(dsn: str, scale: float) -> list[Figure]:
    """With 4 connections and a 5 ms flush, so that only waiting for locks and flushes counts."""
    return await _commits_kept(dsn, scale, connections=4, flush=0.005)


async def _commits_kept(dsn: str, scale: float, connections: int, flush: float) -> list[Figure]:
    """Each transaction inserts a row and then makes the call. A node in another process runs the jobs."""
    await slow_down_flushes(dsn, flush)
    committed: dict[int, float] = {}
    numbers = itertools.count()
    async with (
        Bikesched(dsn, work=False) as node,
        asyncpg.create_pool(dsn, min_size=connections, max_size=connections, reset=_no_reset) as pool,
    ):
        await pool.execute("CREATE TABLE orders (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, text text)")
        calls: dict[str, Callable[[Any, int], Awaitable[object]]] = {
            "A second `INSERT`": lambda db, n: db.execute(INSERT, TEXT),
            "`schedule`": lambda db, n: node.schedule("job", n, connection=db),
            "`bikesched_schedule`": lambda db, n: db.execute("SELECT bikesched_schedule('job', $1::int)", n),
            "`publish`": lambda db, n: node.publish("event", n, connection=db),
            "`send`": lambda db, n: node.send("mailbox", n, connection=db),
        }

        async def commits_per_second(call: Callable[[Any, int], Awaitable[object]]) -> float:
            async def commit(number: int) -> None:
                async with pool.acquire() as db, db.transaction():
                    await db.execute(INSERT, TEXT)
                    await call(db, number)
                committed[number] = time.monotonic()

            return await rate_of(commit, numbers, connections, 2 * scale)

        with started(_report_starts, dsn) as worker:
            await worker.receive()
            rounds = [[await commits_per_second(call) for call in calls.values()] for _ in range(ROUNDS)]
            await node.schedule("report")
            delays = [began - committed[number] for number, began in (await worker.receive()).items()]
            idle = await transactions_per_second(dsn, UPKEEP_CYCLE * min(scale, 1))
    plain, *others = map(statistics.median, zip(*rounds, strict=True))
    first, *titles = calls
    return [
        Figure(f"{first}: the application's commits", plain, "/s"),
        *(Figure(title, 100 * rate / plain, "%", at_least=80) for title, rate in zip(titles, others, strict=True)),
        Figure("From the commit to the job's start, median", statistics.median(delays) * 1000, "ms", at_most=25),
        Figure("The node's transactions once it is idle again", idle, "/s", at_most=1),
    ]


async def _no_reset(connection: object) -> None:
    pass


async def _report_starts(send: Send, dsn: str) -> None:
    node, starts = Bikesched(dsn), dict[int, float]()

    @node.handler("job")
    async def note_start(job: Job[int]) -> None:
        starts[job.payload] = time.monotonic()

    @node.handler("report")
    async def report(job: Job[None]) -> None:
        send(starts)

    await node.start()
    send("ready")
    await asyncio.Event().wait()


MEASUREMENTS = [own_transactions, own_transactions_spare_cpu]
