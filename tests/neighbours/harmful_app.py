"""Handlers that harm their process, and harmless ones to run beside them. Each prints a line when it begins."""

import asyncio
import ctypes
import json
import multiprocessing
import os
import signal
import time

from bikesched import Bikesched, Retry

# While this file exists, a process that replaces a dead one does not start, so another node gets the dead one's jobs.
while os.path.exists(os.environ.get("HOLD_START", "")):
    time.sleep(0.05)

bikesched = Bikesched(**json.loads(os.environ.get("SETTINGS", "{}")))
ONCE = Retry(attempts=1)
leaked = []


def keep_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@bikesched.handler("harmless", retry=ONCE)
async def harmless(job):
    """Runs until the file in its payload exists."""
    print(f"harmless begins in {os.getpid()}")
    while not os.path.exists(job.payload):
        await asyncio.sleep(0.1)


@bikesched.handler("block", retry=ONCE)
async def block(job):
    async def in_a_task_of_its_own():
        print(f"block begins in {os.getpid()}")
        time.sleep(job.payload)  # the line that blocks

    await asyncio.gather(in_a_task_of_its_own())
    return "done"


@bikesched.handler("gil", retry=ONCE)
async def gil(job):
    def work():
        print(f"gil begins in {os.getpid()}")
        for seconds in job.payload:
            keep_the_gil(seconds)
        return "done"

    return await job.step("work", work)


@bikesched.handler("poison", retry=ONCE)
async def poison(job):
    os.kill(os.getpid(), signal.SIGKILL)


@bikesched.handler("leak", retry=ONCE)
async def leak(job):
    """Kills its process at every second step that it runs there."""

    async def grow():
        await asyncio.sleep(0.05)
        leaked.append(job.id)
        if len(leaked) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    for number in range(job.payload):
        await job.step(f"grow-{number}", grow)


@bikesched.handler("fork", retry=ONCE)
async def fork(job):
    def end_a_busy_pool():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.apply_async(time.sleep, [600])
            pool.apply(time.sleep, [0.2])
        early = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        early.start()
        early.terminate()
        early.join()
        return early.exitcode

    return await job.step("pool", end_a_busy_pool)


@bikesched.handler("freeze", retry=ONCE)
async def freeze(job):
    async def lock_and_freeze(connection):
        await connection.execute("SELECT pg_advisory_xact_lock(1)")
        print("freezing")
        os.kill(os.getpid(), signal.SIGSTOP)

    await job.transaction("lock", lock_and_freeze)


async def main():
    async with bikesched:
        print("is ready")
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
