"""A node for tests to kill: `crashing DSN JOB` schedules that job and hangs part of the way, `crashing DSN` goes on."""

import asyncio
import random
import sys

from bikesched import Bikesched, PermanentError, current_step

dsn, *jobs = sys.argv[1:]
outages = [OSError("503")]
node = Bikesched(dsn, node_timeout=2)


async def hang_if_first(message):
    if jobs:
        print(message)
        await asyncio.Event().wait()


async def do(name):
    await asyncio.sleep(random.random() / 20)
    print("ran", name)
    return name


async def undo(name):
    print("undoing", name, current_step().key)
    if name == "b":
        await hang_if_first("stuck")


@node.handler("branches")
async def branches(job):
    results = await asyncio.gather(*(job.step(name, do, name) for name in "abc"))
    await hang_if_first("all recorded")
    print("results:", *results)


@node.handler("saga")
async def saga(job):
    for name in "abc":
        await job.step(name, do, name, compensate=undo)
    raise PermanentError("sold out")


async def take_money():
    print("charged", key := current_step().key)
    await hang_if_first("stuck")
    if outages:
        raise outages.pop()
    return key


@node.handler("charge")
async def charge(job):
    await job.step("a", do, "a", compensate=undo)
    await job.step("charge", take_money, compensate=undo)
    await job.step("ship", do, "ship")


@node.on_failure(saga)
async def report(job, error):
    print("failed:", error.message)


async def main():
    async with node:
        for job in jobs:
            await node.schedule(job)
        await asyncio.Event().wait()


asyncio.run(main())
