"""procrastinate."""

import logging

from procrastinate import App, PsycopgConnector

from benchmarks.systems.base import CONNECTIONS, SLOTS, System, fields


class Adapter(System):
    tuning = "psycopg pool of 10 in autocommit, an async task, `batch_defer_async` for bulk"
    stored_sql = "SELECT count(*) FROM procrastinate_jobs"
    succeeded_sql = "SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded'"

    async def install(self) -> None:
        async with App(connector=PsycopgConnector(conninfo=self.dsn)).open_async() as app:
            await app.schema_manager.apply_schema_async()

    async def connect(self) -> None:
        logging.getLogger("procrastinate").setLevel(logging.ERROR)
        connector = PsycopgConnector(
            conninfo=self.dsn, min_size=CONNECTIONS, max_size=CONNECTIONS, configure=lambda c: c.set_autocommit(True)
        )
        self.app = App(connector=connector)

        @self.app.task(name="job")
        async def plain(number: int, text: str) -> None:
            self.probe.plain(text)

        self.task = plain
        await self.app.open_async()

    async def work(self) -> None:
        self.in_background(self.app.run_worker_async(concurrency=SLOTS, install_signal_handlers=False))

    async def schedule(self, number: int) -> None:
        await self.task.defer_async(**fields(number))

    async def schedule_many(self, numbers: range) -> None:
        await self.task.batch_defer_async(*map(fields, numbers))
