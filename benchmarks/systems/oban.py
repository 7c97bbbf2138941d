"""oban."""

from typing import Any

from oban import Job, Oban, schema, worker
from psycopg_pool import AsyncConnectionPool

from benchmarks.systems.base import CONNECTIONS, SLOTS, System, fields


class Adapter(System):
    tuning = "psycopg pool of 10 in autocommit (one transaction for a bulk call), no debounce between fetches"
    stored_sql = "SELECT count(*) FROM oban_jobs"
    succeeded_sql = "SELECT count(*) FROM oban_jobs WHERE state = 'completed'"

    async def install(self) -> None:
        async with AsyncConnectionPool(self.dsn, min_size=1, open=False) as pool:
            await schema.install(pool)

    async def connect(self) -> None:
        probe = self.probe

        @worker()
        class Plain:
            async def process(self, job: Job) -> None:
                probe.plain(job.args["text"])

        self.worker: Any = Plain  # the decorator adds `new`, which the type checker cannot see
        self.pool = AsyncConnectionPool(self.dsn, min_size=CONNECTIONS, kwargs={"autocommit": True}, open=False)
        await self.pool.open(wait=True)
        self.oban = Oban(pool=self.pool, queues={"default": {"limit": SLOTS, "debounce_interval": 0}})

    async def work(self) -> None:
        await self.oban.start()

    async def schedule(self, number: int) -> None:
        await self.oban.enqueue(self.worker.new(fields(number)))

    async def schedule_many(self, numbers: range) -> None:
        async with self.pool.connection() as connection, connection.transaction():
            await self.oban.enqueue_many([self.worker.new(fields(n)) for n in numbers], conn=connection)
