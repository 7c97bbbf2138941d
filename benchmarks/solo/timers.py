"""How late delayed jobs start."""

import random
import statistics
import time
from datetime import UTC, datetime, timedelta

from benchmarks.solo.figures import Figure
from benchmarks.solo.load import PLAIN, Tally, store
from benchmarks.systems.bikesched import Payload, payload
from bikesched import Bikesched, TypedJob

FLOOD = TypedJob("flood", Payload)
SLOWEST_STORING = 10_000  # jobs a second: the flood must be stored before it falls due


async def delays(dsn: str, scale: float) -> list[Figure]:
    """Another `Bikesched` schedules. A delay counts from the call, so it includes the trip to the database."""
    worker, tally, chance = Bikesched(dsn), Tally(), random.Random(0)
    worker.handler(PLAIN)(tally.handler)
    jobs, flood = max(int(100 * scale), 5), int(100_000 * scale)
    async with worker, Bikesched(dsn, work=False) as producer:

        async def ms_late(delay: float) -> float:
            due_at, count = time.monotonic() + delay, tally.count
            await producer.schedule(PLAIN, payload(count), delay=delay)
            await tally.reaches(count + 1)
            return (tally.last_at - due_at) * 1000

        idle = [await ms_late(chance.uniform(0.02, 0.3)) for _ in range(jobs)]
        floods_at = datetime.now(UTC) + timedelta(seconds=1 + flood / SLOWEST_STORING)
        await store(producer, FLOOD, flood, at=floods_at)
        behind_flood = await ms_late((floods_at - datetime.now(UTC)).total_seconds() + 0.01)
    return [
        Figure(f"Of {jobs} delayed jobs on an idle node, the earliest starts late by", min(idle), "ms", at_least=0),
        Figure("The median one", statistics.median(idle), "ms"),
        Figure("The latest", max(idle), "ms", at_most=100),
        Figure(f"One that is due just after {flood:,} of another name", behind_flood, "ms"),
    ]


MEASUREMENTS = [delays]
