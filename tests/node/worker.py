"""A worker process for tests to watch, signal and kill. It prints a line whenever a handler begins."""

import asyncio
import json
import os
import signal
import sys
from contextlib import suppress

from bikesched import Bikesched, Handlers, Job, Retry

handlers = Handlers()


@handlers.handler("echo")
async def echo(job):
    return job.payload


@handlers.handler("hang", retry=Retry(attempts=1))
async def hang(job):
    print("hanging")
    await asyncio.Event().wait()


@handlers.handler("stubborn", retry=Retry(attempts=1))
async def stubborn(job):
    print("hanging")
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()


@handlers.handler("poison")
async def poison(job):
    await asyncio.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


@handlers.handler("healthy", retry=Retry(attempts=1))
async def healthy(job):
    await asyncio.sleep(0.1)


@handlers.handler("freeze")
async def freeze(job: Job[str]) -> str:
    """Stops its whole process, and on waking writes at once, before the node can find out what has happened."""
    print("freezing")
    os.kill(os.getpid(), signal.SIGSTOP)
    if job.payload == "step":
        await job.step("late", asyncio.sleep, 0)
    elif job.payload == "child":
        await job.spawn("late", "unhandled")
    return "from the frozen node"


async def round_trip(node, **options):
    """Check that a node runs a job from end to end."""
    handle = await node.schedule(echo, "hello", **options)
    assert await handle.result(20) == "hello"


async def start_worker(spawn, dsn, **settings):
    process = spawn(__name__, json.dumps({"poll_interval": 3600, **settings}), env={"BIKESCHED_DSN": dsn})
    await process.wait_for_output("started", 60)
    return process


async def main(settings):
    node, stop = Bikesched(**settings), asyncio.Event()
    node.include(handlers)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with node:
        print("started")
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
