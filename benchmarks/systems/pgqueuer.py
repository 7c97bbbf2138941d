"""pgqueuer."""

import asyncpg
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, Queries, QueueManager
from pydantic_core import from_json, to_json

from benchmarks.server import connected
from benchmarks.systems.base import CONNECTIONS, SLOTS, System, fields


async def skip_reset(connection: object) -> None:
    """Saves the round trip that asyncpg makes whenever a connection returns to its pool."""


class Adapter(System):
    tuning = (
        "asyncpg pool of 10 with no reset on release, durable tables, "
        "batches of 50 (the most it allows with 100 slots), JSON by pydantic-core"
    )
    stored_sql = "SELECT count(*) FROM pgqueuer"
    succeeded_sql = "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'"

    async def install(self) -> None:
        async with connected(self.dsn) as connection:
            await Queries(AsyncpgDriver(connection)).install()

    async def connect(self) -> None:
        pool = await asyncpg.create_pool(self.dsn, min_size=CONNECTIONS, max_size=CONNECTIONS, reset=skip_reset)
        self.queries = Queries(AsyncpgPoolDriver(pool))

    async def work(self) -> None:
        manager = QueueManager(self.queries)

        @manager.entrypoint("job")
        async def plain(job: Job) -> None:
            self.probe.plain(from_json(job.payload or b"")["text"])

        self.in_background(manager.run(batch_size=SLOTS // 2, max_concurrent_tasks=SLOTS))

    async def schedule(self, number: int) -> None:
        await self.queries.enqueue("job", to_json(fields(number)))

    async def schedule_many(self, numbers: range) -> None:
        await self.queries.enqueue(["job"] * len(numbers), [to_json(fields(n)) for n in numbers], [0] * len(numbers))
