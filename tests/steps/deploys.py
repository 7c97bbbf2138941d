"""Versions of one handler, and a harness that deploys them in turn."""

import asyncio

import asyncpg

from bikesched import Bikesched, Retry

MONTH = 30 * 86_400


def version(handler, attempts=3):
    app = Bikesched()
    app.handler("job", retry=Retry(attempts=attempts))(handler)
    app.handler("child")(_child)
    return app


async def _child(job):
    return job.payload


class World(list):
    """The steps that have run, in order."""

    def step(self, job, name, **options):
        return job.step(name, self.do, name, **options)

    async def do(self, name) -> None:
        self.append(name)

    def named(self, prefix):
        return [name for name in self if name.startswith(prefix)]


def subscription(world, receipts=None):
    """Charges each month. `receipts` is how a deploy has added a receipt to that."""

    async def handler(job):
        for month in range(30):
            await world.step(job, f"charge-{month}")
            if receipts == "plain" or (receipts == "patched" and await job.patched("receipts")):
                await world.step(job, f"receipt-{month}")
            elif receipts == "catch_up":
                await world.step(job, f"receipt-{month}", catch_up=True)
            await job.sleep(f"month-{month}", MONTH)

    return version(handler)


class Interruption:
    """A step function that hangs at its first call, so that the test can stop the node there."""

    def __init__(self):
        self.reached = asyncio.Event()

    async def hang_once(self) -> None:
        if not self.reached.is_set():
            self.reached.set()
            await asyncio.sleep(600)


async def interrupt(harness, interruption, crash, handle=None):
    handle = handle or await harness.bikesched.schedule("job", 4711)
    await interruption.reached.wait()
    if crash:  # the job moves to a copy of its node that has never been alive, so that nobody hands it back
        connection = await asyncpg.connect(harness.dsn)
        await connection.execute("""
            INSERT INTO bikesched_literals SELECT bikesched_lowest_id(), name, at, digests, fingerprint
            FROM bikesched_literals;
            UPDATE bikesched_jobs SET node_id = bikesched_lowest_id()""")
        await connection.close()
    return handle


async def state_of(handle):
    return (await handle.info()).state
