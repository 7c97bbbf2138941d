"""The handlers. Each writes what it does to the ledger, and returns its run's number to show which run counted."""

import asyncio
import json
import os
import time
from dataclasses import dataclass

from bikesched import FixedRate, Handlers, PermanentError, Rate, Retry, current_step
from bikesched._run.context import running
from bikesched._store.dsn import parse_dsn
from tests.streams.narration import narrate
from tests.stress.conversations import converse
from tests.stress.shared_limits import SharedLimits

CONCURRENCY = 3
RATE = Rate(5, per=0.25)
CHILDREN = 3
FLOOD = 16  # the jobs of a fair group that are scheduled just ahead of another group's
PERSISTENT = Retry(attempts=1000, delay=0.05, factor=1)


@dataclass
class Entry:
    """One side of a transfer."""

    account: int
    amount: int
    token: str


def run_number():
    return running.get().number


class Workload:
    """Version 2 gains, loses and reorders steps, and has a handler that version 1 lacks."""

    def __init__(self, ledger, dsn, schema, version):
        self._ledger = ledger
        self._dsn = parse_dsn(dsn)
        self._schema = schema
        self._version = version

    def handlers(self):
        handlers = Handlers()
        for fn in (self.slow, self.transfer, self.pipeline, self.waiter, self.family, self.held, self.held_transaction):
            handlers.handler(fn.__name__, retry=PERSISTENT)(self._witnessed(fn))
        handlers.handler("narrator", retry=PERSISTENT)(self._witnessed(self.narrator))
        handlers.handler("conversation", retry=PERSISTENT)(self._witnessed(self.conversation))
        for fn in (self.listener, self.crashing, self.wedged):
            handlers.handler(fn.__name__)(self._witnessed(fn))
        for name in ("plain", "child", *(["novel"] if self._version == 2 else [])):
            handlers.handler(name)(self._plain())
        for name, options in {
            "limited": {"concurrency": CONCURRENCY},
            "grouped": {"group_concurrency": 1},
            "fair": {"fair": True, "concurrency": CONCURRENCY},
            "rated": {"rate": RATE},
        }.items():
            handlers.handler(name, **options)(self._witnessed(self.brief))
        shared = SharedLimits(self._ledger)
        for fn in (shared.metered, shared.paired):
            handlers.handler(fn.__name__, retry=PERSISTENT)(self._witnessed(fn))
        handlers.handler("tick", recurrence=FixedRate(0.5))(self._witnessed(self.tick))
        return handlers

    def _plain(self):
        async def handler(job):
            self._ledger.note("begin", job.id, run := run_number())
            return run

        return handler

    def _witnessed(self, fn):
        async def handler(job):
            self._ledger.note("begin", job.id, run := run_number())
            try:
                await fn(job)
            finally:
                self._ledger.note("end", job.id, run)
            return run

        return handler

    async def brief(self, job):
        await asyncio.sleep(0.02)

    async def slow(self, job):
        await asyncio.sleep(0.5)

    async def tick(self, job):
        self._ledger.note("tick", job.id, job.occurrence.number, job.occurrence.due_at.timestamp())
        await asyncio.sleep(0.02)

    async def held(self, job):
        """Runs until the scenario releases it, so that a fault is sure to find it running."""
        self._ledger.note("held", job.id)
        while not (self._ledger.folder / job.payload).exists():
            await asyncio.sleep(0.02)

    async def held_transaction(self, job):
        """Like `held`, but it locks an account's row meanwhile, and keeps sending statements on its connection."""

        async def hold(connection):
            await connection.execute(f"SELECT FROM {self._schema}.accounts WHERE id = 0 FOR UPDATE")
            self._ledger.note("held", job.id)
            while not (self._ledger.folder / job.payload).exists():
                await connection.execute("SELECT pg_sleep(0.05)")

        await job.transaction("hold", hold)

    async def transfer(self, job):
        order = job.payload
        for name, account, amount in [("debit", "source", -order["amount"]), ("credit", "target", order["amount"])]:
            entry = await job.transaction(name, self._book, order[account], amount, compensate=self._reverse)
            self._ledger.note("saw", job.id, name, entry.token)
            await job.sleep(f"after-{name}", order["pause"])
        if order["doomed"]:
            raise PermanentError("doomed")

    async def pipeline(self, job):
        first, last = ("fetch", "retired") if self._version == 1 else ("added", "fetch")
        await self._step(job, first, catch_up=first == "added")
        await asyncio.gather(self._step(job, "left"), self._step(job, "flaky"), job.sleep("rest", 0.1))
        await self._step(job, last)

    async def waiter(self, job):
        self._ledger.note("woken", job.id, await job.wait_for_event("approval", "approved", job.payload))

    async def conversation(self, job):
        await converse(job, self._ledger)

    async def listener(self, job):
        await job.wait_for_event("news", "news", job.payload)

    async def narrator(self, job):
        tokens = await narrate(job)
        self._ledger.note("narrated", job.id, run_number(), json.dumps(tokens, separators=(",", ":")))

    async def crashing(self, job):
        self._ledger.note("harmful", job.id)
        os._exit(1)

    async def wedged(self, job):
        self._ledger.note("harmful", job.id)
        time.sleep(3600)

    async def family(self, job):
        results = [await job.call("eldest", "child", 0), *await job.map("rest", "child", range(1, CHILDREN))]
        self._ledger.note("children", job.id, *sorted(results))

    async def _step(self, job, name, **options):
        self._ledger.note("saw", job.id, name, await job.step(name, self._work, **options))

    async def _work(self) -> str:
        token = self._token()
        await asyncio.sleep(0.005)
        if current_step().name == "flaky" and current_step().attempt == 1:
            raise ConnectionError("flaky")
        return token

    async def _book(self, connection, account, amount) -> Entry:
        token = self._token()
        change = f"UPDATE {self._schema}.accounts SET balance = balance + $2 WHERE id = $1"
        await connection.execute(change, account, amount)
        return Entry(account, amount, token)

    async def _reverse(self, entry):
        """A compensation runs at least once, so it uses the step's key, as it would with a payment provider."""
        async with asyncio.timeout(3):
            connection = await self._dsn.connect(statement_cache_size=0)
            try:
                await connection.execute(
                    f"WITH first AS (INSERT INTO {self._schema}.reversals VALUES ($1) "
                    "ON CONFLICT DO NOTHING RETURNING 1) "
                    f"UPDATE {self._schema}.accounts SET balance = balance - $3 FROM first WHERE id = $2",
                    current_step().key,
                    entry.account,
                    entry.amount,
                )
            finally:
                connection.terminate()

    def _token(self):
        """Names this call of a step's function. A later call has a greater token."""
        step = current_step()
        token = f"{run_number():05}.{step.attempt:05}"
        self._ledger.note("call", running.get().id, step.name, token)
        return token
