"""A node whose clock is off by some seconds. It prints each occurrence that it runs."""

import asyncio
import sys
import time

import time_machine

from bikesched import Bikesched, FixedRate


async def tick(job):
    print("ran", job.name, job.occurrence.due_at.isoformat())


async def main(dsn):
    node = Bikesched(dsn, node_timeout=60, poll_interval=3600)
    for missed in ("skip", "once", "all"):
        node.handler(missed, recurrence=FixedRate(600), missed=missed)(tick)
    async with node:
        print("ready")
        await asyncio.Event().wait()


if __name__ == "__main__":
    with time_machine.travel(time.time() + float(sys.argv[2])):
        asyncio.run(main(sys.argv[1]))
