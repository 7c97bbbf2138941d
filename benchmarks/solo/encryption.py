"""What `Encrypted` leaves of the throughput."""

import statistics
import time

from benchmarks.solo.figures import Figure
from benchmarks.solo.load import Tally, settled, store
from benchmarks.systems.bikesched import Payload
from bikesched import Bikesched, Encrypted, Job, TypedJob

ROUNDS = 5
WORK = TypedJob("work", Payload)


async def echo(payload: Payload) -> Payload:
    return payload


async def rates(dsn: str, jobs: int, steps: int, serializer: Encrypted | None) -> tuple[float, float]:
    """Jobs a second that are scheduled in bulk, and that a new node works off."""
    node, tally = Bikesched(dsn, serializer=serializer), Tally()

    @node.handler(WORK)
    async def work(job: Job[Payload]) -> None:
        for number in range(steps):
            await job.step(f"step-{number}", echo, job.payload)
        tally.add()

    await node.start(work=False)
    began = time.monotonic()
    await store(node, WORK, jobs)
    scheduling = jobs / (time.monotonic() - began)
    await node.stop()
    await settled(dsn)
    async with node:
        await tally.reaches(jobs)
    return scheduling, jobs / (time.monotonic() - tally.first_at)  # stop() has waited for the last outcomes


async def encryption(dsn: str, scale: float) -> list[Figure]:
    """Each round measures with and without it in turn, and the median of their ratios counts."""
    serializer = Encrypted(Encrypted.generate_key())

    async def shares(jobs: int, steps: int) -> list[float]:
        rounds = []
        for _ in range(ROUNDS):
            encrypted, plain = await rates(dsn, jobs, steps, serializer), await rates(dsn, jobs, steps, None)
            rounds.append([100 * one / other for one, other in zip(encrypted, plain, strict=True)])
        return list(map(statistics.median, zip(*rounds, strict=True)))

    scheduling, plain_jobs = await shares(int(40_000 * scale), 0)
    _, with_steps = await shares(int(5_000 * scale), 5)
    measured = {"Bulk scheduling": scheduling, "Plain jobs": plain_jobs, "Jobs of five steps": with_steps}
    return [Figure(f"{what}, encrypted", share, "% of throughput", at_least=70) for what, share in measured.items()]


MEASUREMENTS = [encryption]
