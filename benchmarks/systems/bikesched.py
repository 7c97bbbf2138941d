"""bikesched."""

import threading
from collections import Counter
from collections.abc import AsyncIterator

from pydantic import BaseModel

from benchmarks.systems.base import SLOTS, STEPS, STREAMING_JOBS, TEXT, Kind, System, group_of, increment, tenant_of
from bikesched import Bikesched, BlockingJob, Item, Job, Mailbox, Stream, TypedEvent, TypedJob, current_step


class Payload(BaseModel):
    number: int
    text: str


def payload(number: int) -> Payload:
    return Payload(number=number, text=TEXT)


JOB = TypedJob("job", Payload, type(None))
CHILD = TypedJob("child", Payload, int)
ITEMS = Stream("items", float)
EVENT = TypedEvent("event", Payload)
INBOX = Mailbox("inbox", Payload)
TURNS = 100  # between the restarts of a conversation


class Adapter(System):
    tuning = "its defaults, with a pydantic model as the payload"
    kinds = frozenset(Kind)
    stored_sql = "SELECT count(*) FROM bikesched_jobs"
    succeeded_sql = "SELECT count(*) FROM bikesched_jobs WHERE state = 'succeeded'"
    items_sql = "SELECT sum(count) FROM bikesched_stream_items"
    waiting_sql = "SELECT count(*) FROM bikesched_jobs WHERE state = 'waiting'"

    async def install(self) -> None:
        async with Bikesched(self.dsn, work=False):
            pass

    async def connect(self) -> None:
        self.node = self._new_node()
        self._turns = Counter[int]()
        self._register()
        if self.kind is Kind.FAIR:  # as dbos registers its queue before the jobs come
            async with self.node:
                pass
        await self.node.start(work=False)

    async def work(self) -> None:
        await self.node.stop()
        await self.node.start(work=True)

    async def schedule(self, number: int) -> None:
        await self.node.schedule(JOB, payload(number))

    async def schedule_many(self, numbers: range) -> None:
        if group := {Kind.GROUPED: group_of, Kind.FAIR: tenant_of}.get(self.kind):
            await self.node.schedule_many(JOB, [JOB.with_options(payload(n), group=group(n)) for n in numbers])
        else:
            await self.node.schedule_many(JOB, [payload(n) for n in numbers])

    async def publish(self, number: int) -> None:
        await self.node.publish(EVENT, number, payload(number))

    async def send(self, number: int, turn: int) -> None:
        await self.node.send(INBOX, number, payload(turn))

    async def schedule_streaming(self, items: int) -> str:
        return str((await self.node.schedule(JOB, payload(items))).id)

    async def follow(self, job_id: str) -> AsyncIterator[float]:
        async for item in self.node.job(job_id).stream(ITEMS):
            assert isinstance(item, Item)
            yield item.value

    def _new_node(self) -> Bikesched:
        return Bikesched(self.dsn, slots=STREAMING_JOBS if self.kind is Kind.STREAMING else SLOTS)

    def _register(self) -> None:
        match self.kind:
            case Kind.PLAIN:
                self.node.handler(JOB)(self._plain)
            case Kind.STEPS:
                self.node.handler(JOB)(self._steps)
            case Kind.WAITING:
                self.node.handler(JOB)(self._waiting)
            case Kind.PARENT:
                self.node.handler(JOB)(self._parent)
                self.node.handler(CHILD)(self._child)
            case Kind.STREAMING:
                self.node.handler(JOB)(self._streaming)
            case Kind.CONVERSATION:
                self.node.handler(JOB)(self._conversation)
            case Kind.GROUPED:
                self.node.handler(JOB, group_concurrency=1)(self._grouped)
            case Kind.FAIR:
                self.node.handler(JOB, fair=True)(self._plain)

    async def _plain(self, job: Job[Payload]) -> None:
        self.probe.plain(job.payload.text)

    async def _steps(self, job: Job[Payload]) -> None:
        self.probe.begin()
        value = 0
        for name in STEPS:
            value = await job.step(name, increment, value)
        self.probe.stepped(value)

    async def _waiting(self, job: Job[Payload]) -> None:
        event = await job.wait_for_event("wait", EVENT, job.payload.number)
        self.probe.resumed(job.payload.number, event.number)

    async def _conversation(self, job: Job[Payload]) -> None:
        number = job.payload.number
        for turn in range(TURNS):
            message = await job.receive(f"turn-{turn}", INBOX, number)
            if message.number >= self._turns[number]:  # otherwise this is a replay
                self._turns[number] = message.number + 1
                self.probe.on_message(number, message.number)
        await job.restart(job.payload)

    async def _parent(self, job: Job[Payload]) -> None:
        count = job.payload.number
        self.probe.collected(count, await job.map("children", CHILD, [payload(n) for n in range(count)]))

    async def _child(self, job: Job[Payload]) -> int:
        return job.payload.number

    async def _streaming(self, job: Job[Payload]) -> None:
        await job.step("emit", self._emit, job.payload.number)

    async def _emit(self, count: int) -> None:
        async for item in self.probe.items(count):
            current_step().emit(ITEMS, item)

    async def _grouped(self, job: Job[Payload]) -> None:
        await self.probe.take_turn(job.payload.number)


class BlockingAdapter(Adapter):
    """Plain jobs whose handler is a `def`."""

    threads: int | None = None

    def _new_node(self) -> Bikesched:
        return Bikesched(self.dsn, threads=self.threads)

    def _register(self) -> None:
        counting = threading.Lock()

        @self.node.handler(JOB)
        def plain(job: BlockingJob[Payload]) -> None:
            with counting:
                self.probe.plain(job.payload.text)
