"""A process with two nodes, which prints when each handler starts and ends."""

import asyncio
import os
import sys
import time

from bikesched import Bikesched, Rate

RATE = Rate(5, per=0.4)
LIMITS = {
    "single": {"concurrency": 1},
    "rated": {"rate": RATE},
    "grouped": {"group_concurrency": 1},
    "group-rated": {"group_rate": RATE},
}


async def work(job):
    label, stay = job.payload
    print("start", job.name, label, time.monotonic())
    await asyncio.sleep(stay)
    print("end", job.name, label, time.monotonic())


async def answer(job):
    pass


async def main(dsn, node_timeout):
    for number in range(2):
        node = Bikesched(dsn, node_timeout=float(node_timeout), poll_interval=3600)
        for name, limits in LIMITS.items():
            node.handler(name, **limits)(work)
        node.handler(ping := f"ping-{os.getpid()}-{number}", queue="pings")(answer)
        await node.start()
        print(ping)
    print("ready")
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
