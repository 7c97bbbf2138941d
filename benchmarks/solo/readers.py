"""Many readers of streams on one node, while another process runs the jobs."""

import asyncio
import statistics
import time

from benchmarks.process import Send, started
from benchmarks.server import connected
from benchmarks.solo.figures import Figure
from bikesched import Bikesched, Item, Job, Stream, current_step

TIMES = Stream("times", float)
ITEMS = 20
PAUSE = 0.25
CONNECTIONS = """SELECT count(*) FROM pg_stat_activity
                 WHERE datname = current_database() AND application_name = 'readers'"""


async def readers(dsn: str, scale: float) -> list[Figure]:
    """Each job emits four items a second. The connections are counted against those of a node with one reader."""
    count, figures = max(int(5000 * scale), 200), []
    with started(_work, dsn) as worker:
        await worker.receive()
        _, alone = await _follow(dsn, 1, 1)
        assert alone > 0
        for jobs, whose in ((1, "one job"), (200, "200 jobs")):
            latency, connections = await _follow(dsn, jobs, count)
            figures += [
                Figure(f"{count:,} readers of {whose}: median from `emit` to a reader", latency * 1000, "ms"),
                Figure("Their connections, beyond those for one reader", connections - alone, "", at_most=0),
            ]
    return figures


async def _follow(dsn: str, jobs: int, count: int) -> tuple[float, int]:
    """Returns the median latency, and the connections that the readers' node has opened."""
    named = f"{dsn}{'&' if '?' in dsn else '?'}application_name=readers"
    async with Bikesched(named, work=False) as node, connected(dsn) as database:
        handles = await node.schedule_many("talk", range(jobs), delay=1)

        async def read(number: int) -> list[float]:
            items = handles[number % jobs].stream(TIMES)
            latencies = [time.monotonic() - item.value async for item in items if isinstance(item, Item)]
            assert len(latencies) == ITEMS
            return latencies

        latencies = await asyncio.gather(*map(read, range(count)))
        return statistics.median(each for some in latencies for each in some), await database.fetchval(CONNECTIONS)


async def _work(send: Send, dsn: str) -> None:
    node = Bikesched(dsn, slots=200)

    async def emit(number: int) -> None:
        await asyncio.sleep(PAUSE * number / 200)  # so that the jobs do not all emit at the same moment
        for _ in range(ITEMS):
            current_step().emit(TIMES, time.monotonic())
            await asyncio.sleep(PAUSE)

    @node.handler("talk")
    async def talk(job: Job[int]) -> None:
        await job.step("emit", emit, job.payload)

    async with node:
        send("ready")
        await asyncio.Event().wait()


MEASUREMENTS = [readers]
