"""dbos."""

from collections.abc import AsyncIterator, Callable, Coroutine

from dbos import DBOS, DBOSClient, EnqueueOptions

from benchmarks.systems.base import (
    SLOTS,
    STEPS,
    STREAMING_JOBS,
    Fields,
    Kind,
    System,
    fields,
    group_of,
    increment,
    tenant_of,
)

Workflow = Callable[[Fields], Coroutine[object, object, None]]

POLL_INTERVAL = 0.01
# A workflow keeps its slot while it waits, so queues of workflows that wait can have no limit.
QUEUES: dict[str, Fields] = {
    Kind.PLAIN: {"worker_concurrency": SLOTS},
    Kind.STEPS: {"worker_concurrency": SLOTS},
    Kind.WAITING: {},
    Kind.CONVERSATION: {},
    Kind.PARENT: {},
    Kind.STREAMING: {"worker_concurrency": STREAMING_JOBS},
    Kind.GROUPED: {"worker_concurrency": SLOTS, "partition_concurrency": 1},
    Kind.FAIR: {"worker_concurrency": SLOTS, "partition_worker_concurrency": SLOTS},  # one claim can fill all slots
}


class Adapter(System):
    tuning = (
        "async workflows on a queue that polls every 10 ms, with no slot limit for those that wait; "
        "children, and jobs that a worker schedules for itself, start directly and skip the queue; "
        "tenants are partitions, each of which may use all slots; "
        "streams are written in a step, and where latency is timed their reader listens and they notify after 1 ms"
    )
    kinds = frozenset(Kind)
    has_bulk = False
    stored_sql = "SELECT count(*) FROM dbos.workflow_status"
    succeeded_sql = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"
    items_sql = "SELECT count(*) FROM dbos.streams"
    waiting_sql = "SELECT count(*) FROM dbos.operation_outputs WHERE function_name = 'DBOS.sleep'"  # recv's deadline

    async def install(self) -> None:
        self._configure()
        DBOS.launch()
        for name, limits in QUEUES.items():
            await DBOS.register_queue_async(str(name), polling_interval_sec=POLL_INTERVAL, **limits)
        DBOS.destroy()

    async def connect(self) -> None:
        self.client = DBOSClient(
            system_database_url=self.dsn,
            system_database_pool_size=20,
            application_name="bench",
            use_listen_notify=self.kind is Kind.STREAMING,
        )
        self.workflow: Workflow | None = None

    async def work(self) -> None:
        self._configure()
        self.workflow = self._register()
        DBOS.listen_queues([str(self.kind)])
        DBOS.launch()

    async def schedule(self, number: int) -> None:
        if self.workflow and self.kind in (Kind.PLAIN, Kind.PARENT):
            await DBOS.start_workflow_async(self.workflow, fields(number))
            return
        options: EnqueueOptions = {"queue_name": str(self.kind), "workflow_name": "job"}
        if self.kind in (Kind.WAITING, Kind.CONVERSATION):
            options["workflow_id"] = f"job-{number}"
        elif self.kind is Kind.GROUPED:
            options["queue_partition_key"] = group_of(number)
        elif self.kind is Kind.FAIR:
            options["queue_partition_key"] = tenant_of(number)
        await self.client.enqueue_async(options, fields(number))

    async def publish(self, number: int) -> None:
        await self.client.send_async(f"job-{number}", fields(number))

    async def send(self, number: int, turn: int) -> None:
        await self.client.send_async(f"job-{number}", fields(turn))

    async def schedule_streaming(self, items: int) -> str:
        options: EnqueueOptions = {"queue_name": str(self.kind), "workflow_name": "job"}
        return (await self.client.enqueue_async(options, fields(items))).get_workflow_id()

    def follow(self, job_id: str) -> AsyncIterator[float]:
        return self.client.read_stream_async(job_id, "items")

    def _configure(self) -> None:
        DBOS(
            config={
                "name": "bench",
                "application_version": "1",
                "system_database_url": self.dsn,
                "log_level": "ERROR",
                "notification_coalesce_sec": 0.001 if self.probe.item_pause else None,
            }
        )

    def _register(self) -> Workflow:
        step = DBOS.step()(increment)

        async def plain(payload: Fields) -> None:
            self.probe.plain(payload["text"])

        async def steps(payload: Fields) -> None:
            self.probe.begin()
            value = 0
            for _ in STEPS:
                value = await step(value)
            self.probe.stepped(value)

        async def waiting(payload: Fields) -> None:
            event = await DBOS.recv_async(timeout_seconds=3600)
            self.probe.resumed(payload["number"], event["number"])

        async def conversation(payload: Fields) -> None:
            while True:
                message = await DBOS.recv_async(timeout_seconds=3600)
                self.probe.on_message(payload["number"], message["number"])

        @DBOS.workflow()
        async def child(payload: Fields) -> object:
            return payload["number"]

        async def parent(payload: Fields) -> None:
            children = [await DBOS.start_workflow_async(child, fields(n)) for n in range(payload["number"])]
            results = [await handle.get_result(polling_interval_sec=POLL_INTERVAL) for handle in children]
            self.probe.collected(payload["number"], results)

        async def grouped(payload: Fields) -> None:
            await self.probe.take_turn(payload["number"])

        @DBOS.step()
        async def emit(count: int) -> None:
            async for item in self.probe.items(count):
                await DBOS.write_stream_async("items", item)

        async def streaming(payload: Fields) -> None:
            await emit(payload["number"])

        handlers = {
            Kind.STREAMING: streaming,
            Kind.PLAIN: plain,
            Kind.STEPS: steps,
            Kind.WAITING: waiting,
            Kind.CONVERSATION: conversation,
            Kind.PARENT: parent,
            Kind.GROUPED: grouped,
            Kind.FAIR: plain,
        }
        return DBOS.workflow(name="job")(handlers[self.kind])
