"""The workloads on streams. An item is the time at which it was emitted."""

import statistics
import time

from benchmarks.results import Sample
from benchmarks.server import settle
from benchmarks.systems.base import STREAMING_JOBS
from benchmarks.trial import Trial, WrongResult

PAUSE = 0.015  # mean seconds between the items whose latency is timed
WARM_UP = 20  # items


async def stream_items(trial: Trial) -> Sample:
    """Time the jobs from the first item until all have succeeded. Then read some of the streams back."""
    system, each = trial.system, max(trial.size // STREAMING_JOBS, 1)
    ids = [await system.schedule_streaming(each) for _ in range(STREAMING_JOBS)]
    await settle(trial.database)
    await system.work()
    await trial.handlers_finished(STREAMING_JOBS)
    ended = await trial.counted(system.succeeded_sql, STREAMING_JOBS)
    await trial.expect(system.items_sql, each * STREAMING_JOBS)
    for job_id in ids[::50]:
        if len(items := [item async for item in system.follow(job_id)]) != each or items != sorted(items):
            raise WrongResult("a stream has lost items, or has them out of order")
    return Sample(each * STREAMING_JOBS / (ended - system.probe.first_started_at), STREAMING_JOBS)


async def stream_latency(trial: Trial) -> Sample:
    """Time from the call that emits to a reader in another process, which shares the monotonic clock."""
    count = WARM_UP + round(trial.seconds / PAUSE)
    async with trial.other_worker(item_pause=PAUSE):
        await settle(trial.database)
        job_id = await trial.system.schedule_streaming(count)
        latencies = [time.monotonic() - emitted async for emitted in trial.system.follow(job_id)]
    if len(latencies) != count:
        raise WrongResult(f"the reader got {len(latencies)} items instead of {count}")
    return Sample(statistics.median(latencies[WARM_UP:]) * 1000, 1)
