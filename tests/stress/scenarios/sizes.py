"""Input that is large, and input that is too large."""

import asyncio
import logging
import resource
import time

from bikesched import Bikesched, BikeschedError, JobFailed
from tests.stress.nodes import processes
from tests.support.waiting import until

MEMORY_CAP = 2**30
MAX_PAYLOAD = 16 * 2**20
MAX_STEPS = 25_000
MAX_CHILDREN = 100_000


async def backlog(trial):
    """200,000 jobs are scheduled in one call and fall due at one moment. Urgent jobs still get through."""
    async with trial.stage(node_timeout=10) as stage:
        count = trial.scaled(200_000)
        await stage.traffic.many("plain", count, priority=-1, delay=count / 20_000)
        await asyncio.sleep(count / 40_000)
        for _ in range(trial.scaled(20)):
            trial.report.worst("seconds for an urgent job meanwhile", await stage.round_trip(stage.nodes[0]), at_most=2)
            await asyncio.sleep(0.25)


async def limits(trial):
    """Input at each stated limit works, and just past it is refused, in a process whose memory is capped."""
    async with trial.stage(node_timeout=30, load=0.2):
        ours, theirs = processes.Pipe(duplex=False)
        dsn = trial.postgres.dsn("app")
        process = processes.Process(target=_under_a_cap, args=(dsn, trial.scale >= 1, theirs))
        process.start()
        try:
            await until(lambda: not process.is_alive(), 300)
        finally:
            process.kill()
        assert process.exitcode == 0, f"the capped process ended with {process.exitcode}"
        refusals, peak = ours.recv()
        trial.report.measure("seconds for the slowest refusal", max(refusals), at_most=1)
        trial.report.measure("peak MB", peak, at_most=MEMORY_CAP / 2**20)


def _under_a_cap(dsn, in_full, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    logging.disable()  # some jobs are meant to fail
    refusals = asyncio.run(_try_limits(dsn, in_full))
    pipe.send((refusals, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))


async def _try_limits(dsn, in_full):
    bikesched = Bikesched(dsn, schema="sizes")

    @bikesched.handler("echo")
    async def echo(job):
        return job.payload

    @bikesched.handler("steps")
    async def steps(job):
        for first in range(0, job.payload, 500):
            numbers = range(first, min(first + 500, job.payload))
            await asyncio.gather(*(job.step(f"step-{n}", asyncio.sleep, 0) for n in numbers))
        return job.payload

    @bikesched.handler("children")
    async def children(job):
        return sum(await job.map("all", echo, [1] * job.payload))

    async def result(name, payload, **options):
        return await (await bikesched.schedule(name, payload, **options)).result(240)

    async with bikesched:
        largest = "x" * (MAX_PAYLOAD - 2)  # with its quotes
        assert await result("echo", largest, idempotency_key="k" * 500, reference="r" * 500) == largest
        handles = await bikesched.schedule_many("echo", ["x" * 2**20] * (100 if in_full else 10))
        for handle in handles:
            assert len(await handle.result(240)) == 2**20
        await bikesched.schedule("n" * 200)
        for name, limit in [("steps", MAX_STEPS), ("children", MAX_CHILDREN)]:
            assert await result(name, count := limit if in_full else limit // 100) == count
        await _refused(result("children", MAX_CHILDREN + 1), "100,000", JobFailed)
        if in_full:
            await _refused(result("steps", MAX_STEPS + 1), "25,000", JobFailed)
        return [
            await _refused(bikesched.schedule("echo", largest + "x"), "max_payload"),
            await _refused(bikesched.schedule("echo", largest * 10), "max_payload"),
            await _refused(bikesched.publish("event", "key", largest + "x"), "max_payload"),
            await _refused(bikesched.schedule("n" * 201), "200"),
            await _refused(bikesched.schedule("echo", idempotency_key="k" * 501), "500"),
            await _refused(bikesched.publish("event", "k" * 501), "500"),
        ]


async def _refused(call, naming, error_class=BikeschedError):
    """Expect the call to be refused, and return how long that took."""
    began = time.monotonic()
    try:
        await call
    except error_class as error:
        assert naming in str(error), error
        return time.monotonic() - began
    raise AssertionError(f"input past the limit of {naming} was accepted")
