"""`bikesched check`, on many jobs in flight."""

import time

from benchmarks.solo.figures import Figure
from benchmarks.solo.load import resident_mb, settled, store, until_counted
from benchmarks.systems.bikesched import Payload
from bikesched import Bikesched, Job, TypedJob
from bikesched._app.check import check_live_jobs

ORDER = TypedJob("order", Payload)


async def _work() -> int:
    return 1


def _release(dsn: str, first_step: str) -> Bikesched:
    node = Bikesched(dsn)

    @node.handler(ORDER)
    async def order(job: Job[Payload]) -> None:
        for step in (first_step, "charge", "confirm"):
            await job.step(step, _work)
        await job.sleep("cool-off", 86_400)

    return node


async def _time_check(node: Bikesched, title: str, jobs: int, held: int) -> list[Figure]:
    memory: list[float] = []
    await node.start(work=False)
    try:
        began = time.monotonic()
        report = await check_live_jobs(node, None, lambda _: memory.append(resident_mb()))
        took = time.monotonic() - began
    finally:
        await node.stop()
    if (report.checked, sum(problem.count for problem in report.problems)) != (jobs, held):
        raise AssertionError(f"expected {held} of {jobs} jobs to be held: {report}")
    return [
        Figure(f"{jobs:,} jobs of three steps and a sleep, {title}", jobs / took, "jobs/s", at_least=2000),
        Figure("Memory gained after the first tenth", memory[-1] - memory[len(memory) // 10], "MB", at_most=20),
    ]


async def check(dsn: str, scale: float) -> list[Figure]:
    jobs = int(100_000 * scale)
    async with _release(dsn, "reserve") as node:
        await store(node, ORDER, jobs)
        await until_counted(dsn, "waiting", jobs, every=0.2)
    await settled(dsn)
    return [
        *await _time_check(_release(dsn, "reserve"), "unchanged", jobs, 0),
        *await _time_check(_release(dsn, "renamed"), "all of which would be held", jobs, jobs),
    ]


MEASUREMENTS = [check]
