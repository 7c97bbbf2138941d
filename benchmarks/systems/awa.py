"""awa-pg, Python bindings to an engine in Rust."""

from dataclasses import dataclass

from awa import AsyncClient, Job

from benchmarks.systems.base import CONNECTIONS, SLOTS, TEXT, System


@dataclass
class Payload:
    number: int
    text: str


class Adapter(System):
    tuning = "its queue-storage engine, pool of 10, `enqueue_many_copy` for bulk"
    stored_sql = "SELECT count(*) FROM awa.ready_entries"
    # Finished jobs are pruned within seconds, and leave only a count.
    succeeded_sql = """
        SELECT (SELECT count(*) FROM awa.done_entries WHERE state = 'completed')
             + (SELECT coalesce(sum(completed_count), 0) FROM awa.receipt_completion_batches)
             + (SELECT coalesce(sum(pruned_completed_count), 0)::bigint FROM awa.queue_terminal_rollups)"""

    async def install(self) -> None:
        async with self._client() as client:
            await client.migrate()
            await client.install_queue_storage()

    async def connect(self) -> None:
        self.client = self._client()

    async def work(self) -> None:
        @self.client.task(Payload)
        async def plain(job: "Job[Payload]") -> None:
            self.probe.plain(job.args.text)

        await self.client.start([{"name": "default", "max_workers": SLOTS}])

    async def schedule(self, number: int) -> None:
        await self.client.insert(Payload(number, TEXT))

    async def schedule_many(self, numbers: range) -> None:
        await self.client.enqueue_many_copy([Payload(n, TEXT) for n in numbers])

    def _client(self) -> AsyncClient:
        # Its driver refuses a URL with a user but no host, even when `?host=` names the socket.
        return AsyncClient(self.dsn.replace("@/", "@localhost/"), max_connections=CONNECTIONS)
