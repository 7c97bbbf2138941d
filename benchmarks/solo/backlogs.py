"""What a million jobs that cannot run cost the jobs that can."""

import statistics
from typing import Any

from benchmarks.server import connected
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import start_latency, store, work_off_rate
from benchmarks.systems.bikesched import Payload
from bikesched import Bikesched, Job, Rate, TypedJob

HELD = TypedJob("held", Payload, queue="held", priority=10)
ROUNDS = 3

# The limits of the held job's handler, and the options that it is scheduled with. None: it has no handler.
HOLDS: dict[str, tuple[dict[str, Any] | None, dict[str, Any]]] = {
    "a pause": ({}, {}),
    "a rate": ({"rate": Rate(1, per=3600)}, {}),
    "no handler": (None, {}),
    "one full group": ({"group_concurrency": 1}, {"group": "full"}),
}


async def backlog(dsn: str, scale: float) -> list[Figure]:
    held, jobs = int(1_000_000 * scale), int(30_000 * scale)
    usual = statistics.median([await work_off_rate(dsn, jobs) for _ in range(ROUNDS)])
    figures, stored_with = [Figure("Work off, with no backlog", usual, "/s")], None
    for cause, (limits, options) in HOLDS.items():

        def prepare(node: Bikesched, limits: dict[str, Any] | None = limits) -> None:
            if limits is not None:
                node.handler(HELD, **limits)(_keep_the_turn)

        async with Bikesched(dsn, work=False) as producer:
            if options != stored_with:
                async with connected(dsn) as database:
                    await database.execute("TRUNCATE bikesched_jobs")
                await work_off_rate(dsn, 100, prepare)  # so that the limit is declared before the backlog comes
                await store(producer, HELD, held, **options)
                stored_with = options
            await (producer.queue("held").pause() if cause == "a pause" else producer.queue("held").resume())
        rate = statistics.median([await work_off_rate(dsn, jobs, prepare) for _ in range(ROUNDS)])
        figures += [
            Figure(f"Beside {held:,} jobs held by {cause}", rate / usual * 100, "% of that", at_least=80),
            Figure("Slowest of 50 starts there", max(await start_latency(dsn, prepare)), "ms", at_most=50),
        ]
    return figures


async def _keep_the_turn(job: Job[Payload]) -> None:
    await job.sleep("hold", 3600)


MEASUREMENTS = [backlog]
