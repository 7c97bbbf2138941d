"""The callers. They write each acknowledged job to the ledger. An error from bikesched fails the scenario."""

import asyncio
import itertools
import time
from contextlib import suppress
from random import Random

from bikesched import DatabaseError, JobFailed, JobNotFound, TypedJob
from bikesched._store.dsn import parse_dsn
from tests.streams.narration import Listener, plot
from tests.stress.conversations import talk
from tests.stress.servers import CONNECTION_ERRORS
from tests.stress.shared_limits import COSTS, PAIRS
from tests.stress.workload import FLOOD

ROUND = 0.1
GROUPS = 3


class Traffic:
    def __init__(self, client, dsn, ledger, random):
        self.client = client
        self._dsn = parse_dsn(dsn)
        self._ledger = ledger
        self._random = random
        self._numbers = itertools.count()

    async def mixed(self, stop, load):
        """Rounds of every kind of job, ten a second at a load of 1, until `stop` is set."""
        async with asyncio.TaskGroup() as side:
            for number in itertools.count():
                if stop.is_set():
                    break
                kinds = [self._keyed(), self._transfer(), self._approval(), self._grouped(number % GROUPS)]
                kinds += [self.schedule("pipeline"), self.schedule("family"), self.many("plain", 5)]
                if number % 10 == 0:  # in bursts, so that the limits are reached
                    kinds += [self.many("limited", 12), self.many("rated", 12)]
                    kinds += [self._metered(), self.many("paired", len(PAIRS))]
                    kinds.append(self.tenants())
                    side.create_task(self._approval(in_transaction=True))
                    side.create_task(self._conversation())
                side.create_task(self._awaited())
                if number % 3 == 0:
                    side.create_task(self.narration(Random(self._random.random())))
                await asyncio.gather(*kinds, asyncio.sleep(ROUND / load))

    async def flood(self, count, over=0):
        """Plain jobs in bulk, spread over that many seconds, at a lower priority than the mixed ones."""
        began = time.monotonic()
        for done in range(0, count, 1000):
            await asyncio.sleep(began + over * done / count - time.monotonic())
            await self.many("plain", min(1000, count - done), priority=-1)

    async def schedule(self, name, payload=None, **options):
        handle = await self.client.schedule(name, payload, **options)
        self._ledger.note("acknowledged", name, handle.id)
        return handle

    async def many(self, name, count, **options):
        handles = await self.client.schedule_many(name, range(count), **options)
        self._ledger.note("acknowledged", name, *(handle.id for handle in handles))

    async def tenants(self):
        """A flood of one new group, and behind it two jobs of another."""
        number, job = next(self._numbers), TypedJob("fair")
        groups = [f"large {number}"] * FLOOD + [f"small {number}"] * 2
        handles = await self.client.schedule_many("fair", [job.with_options(None, group=group) for group in groups])
        for kind in ("acknowledged", "tenants"):
            self._ledger.note(kind, "fair", *(handle.id for handle in handles))

    async def result(self, handle, timeout=None):
        self._ledger.note("result", handle.id, await handle.result(timeout))

    async def cancel(self, handle):
        if await handle.cancel():
            self._ledger.note("cancelled", handle.id)

    async def _awaited(self):
        with suppress(JobFailed):  # the checker judges how it ended
            await self.result(await self.schedule("slow"))

    async def narration(self, random):
        """Follow a job's stream. Some jobs are cancelled half-way, and then retried by hand."""
        handle, listener = await self.schedule("narrator", plot(random)), Listener(random)

        async def cancel():
            await asyncio.sleep(random.uniform(0, 0.08))
            return random.random() < 0.25 and await handle.cancel()

        with suppress(JobNotFound):  # retention may be quicker than the reader
            cancelled, _ = await asyncio.gather(cancel(), listener.listen(lambda: handle))
            if cancelled:
                self._ledger.note("cancelled", handle.id)
                if await handle.retry():
                    self._ledger.note("retried", handle.id)
                    await listener.listen(lambda: handle)
            self._ledger.note("listened", handle.id, *listener.values)

    async def _conversation(self):
        await talk(self.client, self._ledger, self._random, str(next(self._numbers)), 5, self.cancel)

    async def _keyed(self):
        key = next(self._numbers)
        for handle in await asyncio.gather(*(self.schedule("plain", idempotency_key=key) for _ in range(2))):
            self._ledger.note("keyed", key, handle.id)

    async def _metered(self):
        """One by one, so that some cheap steps come when the costly one is in line."""
        for number in range(len(COSTS)):
            await self.schedule("metered", number)
            await asyncio.sleep(0.01)

    async def _grouped(self, group):
        for _ in range(2):
            self._ledger.note("grouped", group, (await self.schedule("grouped", group=group)).id)

    async def _transfer(self):
        random = self._random
        source, target = random.sample(range(100), 2)
        amount, pause, fate = random.randint(1, 10**6), random.choice([0, 0.05]), random.random()
        order = {"source": source, "target": target, "amount": amount, "pause": pause, "doomed": fate < 0.1}
        handle = await self.schedule("transfer", order)
        self._ledger.note("doomed" if order["doomed"] else "transfer", handle.id, source, target, amount)
        if fate > 0.85:
            await asyncio.sleep(random.uniform(0, 0.08))
            await self.cancel(handle)

    async def _approval(self, in_transaction=False):
        """The event races the job that waits for it: it is published before, at the same time, or well after."""
        key = next(self._numbers)

        async def publish(after):
            await asyncio.sleep(after)
            await (self._publish_in_transaction(key) if in_transaction else self.client.publish("approved", key, key))

        delay = self._random.choice([0, self._random.uniform(0, 0.02), 0.09])
        handle, _ = await asyncio.gather(self.schedule("waiter", key), publish(delay))
        self._ledger.note("published", handle.id, key)

    async def _publish_in_transaction(self, key):
        """Publish on the caller's own connection. bikesched does not retry on that, so this does."""
        while True:
            connection = None
            try:
                async with asyncio.timeout(3):
                    connection = await self._dsn.connect(statement_cache_size=0)
                    await connection.execute("BEGIN")
                    await self.client.publish("approved", key, key, idempotency_key=key, connection=connection)
                    await asyncio.sleep(0.05)
                    return await connection.execute("COMMIT")
            except (*CONNECTION_ERRORS, DatabaseError):
                await asyncio.sleep(0.2)
            finally:
                if connection is not None:
                    connection.terminate()
