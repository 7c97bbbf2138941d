"""How many connections a node has under load and when idle, and what giving them back costs the next job."""

import asyncio
import itertools
import time

from benchmarks.server import connected
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import UPKEEP_CYCLE, rate_of, transactions_per_second
from bikesched import Bikesched, Job

CALLERS = 64
IDLE = 45.0  # seconds; a node closes a connection after 20, and its upkeep may use one more meanwhile
BACKENDS = """SELECT count(*) FROM pg_stat_activity
              WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""


async def connections(dsn: str, scale: float) -> list[Figure]:
    """One node schedules and runs jobs with a step and a wait, and serves admin's queries."""
    node, peak = Bikesched(dsn), 0

    @node.handler("order")
    async def order(job: Job[int]) -> None:
        await job.step("reserve", asyncio.sleep, 0)
        await job.wait_for_event("paid", "paid", job.payload)

    @node.handler("clock")
    async def clock(job: Job[None]) -> float:
        return time.monotonic()

    async def call(number: int) -> None:
        handle = await node.schedule("order", number)
        await node.publish("paid", number)
        await handle.result(60)
        if number % CALLERS == 0:
            await node.admin.attention()

    async def start_delay() -> float:
        began = time.monotonic()
        started: float = await (await node.schedule("clock")).result(60)
        return (started - began) * 1000

    async with node, connected(dsn) as database:
        load = asyncio.create_task(rate_of(call, itertools.count(), CALLERS, 10 * scale))
        while not load.done():
            peak = max(peak, await database.fetchval(BACKENDS))
            await asyncio.sleep(0.005)
        await load
        warm = [await start_delay() for _ in range(3)][-1]
        transactions, _ = await asyncio.gather(transactions_per_second(dsn, UPKEEP_CYCLE), asyncio.sleep(IDLE))
        idle = await database.fetchval(BACKENDS)
        cold = await start_delay()
    return [
        Figure("Connections at the peak of the load", peak, "", at_most=5),
        Figure(f"After {IDLE:g} idle seconds", idle, "", at_most=3),
        Figure("Transactions of the idle node meanwhile", transactions, "/s", at_most=1),
        Figure("From `schedule` to the start of a job, just after the load", warm, "ms"),
        Figure("The same for the first job after the idle time", cold, "ms", at_most=10),
    ]


MEASUREMENTS = [connections]
