"""What an adapter provides, and the work that every system's handlers do."""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from enum import StrEnum
from typing import Any, ClassVar

import asyncpg

SLOTS = 100
CONNECTIONS = 10
STEPS = ("one", "two", "three", "four", "five")
GROUP_SIZE = 10
TENANTS = 10
STREAMING_JOBS = 200  # that run at once
TEXT = "x" * 74  # with a six-digit number, a payload is 100 bytes of JSON

Fields = dict[str, Any]


class Kind(StrEnum):
    """The kinds of job that workloads use."""

    PLAIN = "plain"  # does nothing
    STEPS = "steps"  # passes 0 through five durable steps of `increment`
    WAITING = "waiting"  # waits for an event whose key is its number
    PARENT = "parent"  # starts as many children as its number says, and collects the numbers that they return
    STREAMING = "streaming"  # emits as many of `Probe.items` as its number says, in one step
    CONVERSATION = "conversation"  # takes the messages that are sent to its number, for ever
    GROUPED = "grouped"  # runs alone in its group
    FAIR = "fair"  # does nothing, for one of several tenants who share the slots


def fields(number: int) -> Fields:
    """The payload of a job or an event."""
    return {"number": number, "text": TEXT}


def group_of(number: int) -> str:
    """Consecutive jobs share a group, so a system that ignored the limit would run them together."""
    return str(number // GROUP_SIZE)


def tenant_of(number: int) -> str:
    return str(number % TENANTS)


async def increment(value: int) -> int:
    """The body of a step."""
    return value + 1


class Probe:
    """Handlers report here, so that a workload knows when to ask the database, and that the work was right."""

    def __init__(self) -> None:
        self.on_plain: Callable[[float], object] | None = None
        self.on_message: Callable[[int, int], object] = lambda number, turn: None
        self.first_started_at = 0.0
        self.finished = 0
        self.item_pause = 0.0
        self._all_streaming = asyncio.Barrier(STREAMING_JOBS)
        self.faults: list[str] = []
        self._busy_groups: set[str] = set()

    def begin(self) -> None:
        """Called at the start of a job with steps."""
        if not self.first_started_at:
            self.first_started_at = time.monotonic()

    def plain(self, text: str) -> None:
        """The body of a plain job."""
        if self.on_plain:
            self.on_plain(time.monotonic())
        self.begin()
        self._finish(text == TEXT, "a payload was changed")

    def stepped(self, value: int) -> None:
        """Called at the end of a job with steps."""
        self._finish(value == len(STEPS), "a step's result was lost")

    def resumed(self, number: int, event_number: int) -> None:
        """Called at the end of a waiting job."""
        self._finish(number == event_number, "a job got another's event")

    def collected(self, count: int, results: Sequence[object]) -> None:
        """Called at the end of a parent."""
        self._finish(results == list(range(count)), "a child's result was lost")

    async def take_turn(self, number: int) -> None:
        """The body of a grouped job. It yields once, so that an overlap would show."""
        self.begin()
        group = group_of(number)
        alone = group not in self._busy_groups
        self._busy_groups.add(group)
        await asyncio.sleep(0)
        self._busy_groups.discard(group)
        self._finish(alone, "two jobs of one group ran at once")

    async def items(self, count: int) -> AsyncIterator[float]:
        """What a streaming job emits. It yields to the event loop before each, as the reading of a socket would."""
        if not self.item_pause:  # all jobs begin together, which leaves their start-up out of the time
            await self._all_streaming.wait()
        pauses = random.Random(0)
        for _ in range(count):
            await asyncio.sleep(self.item_pause and self.item_pause * pauses.uniform(0.7, 1.3))
            self.begin()
            yield time.monotonic()
        self.finished += 1

    def _finish(self, right: bool, fault: str) -> None:
        self.finished += 1
        if not right:
            self.faults.append(fault)


class System(ABC):
    """Schedules and runs one kind of job on one system. It is never stopped: its process is killed."""

    tuning: ClassVar[str]
    kinds: ClassVar[frozenset[Kind]] = frozenset({Kind.PLAIN})
    has_bulk: ClassVar[bool] = True

    # Queries that count jobs.
    stored_sql: ClassVar[str]
    succeeded_sql: ClassVar[str]
    waiting_sql: ClassVar[str]
    items_sql: ClassVar[str]  # this one counts the items of streams

    def __init__(self, dsn: str, kind: Kind, probe: Probe) -> None:
        self.dsn = dsn
        self.kind = kind
        self.probe = probe
        self._tasks: list[asyncio.Task[object]] = []

    @abstractmethod
    async def install(self) -> None:
        """Create the schema and leave no connection open, so that the database can be copied."""

    @abstractmethod
    async def connect(self) -> None:
        """Get ready to schedule, without running any job."""

    @abstractmethod
    async def work(self) -> None:
        """Start running jobs in the background. Called after `connect`."""

    @abstractmethod
    async def schedule(self, number: int) -> None:
        """Commit one job."""

    async def count(self, database: "asyncpg.Connection[asyncpg.Record]", query: str) -> int:
        """Run one of the queries that count jobs."""
        return int(await database.fetchval(query))

    async def schedule_many(self, numbers: range) -> None:
        """Commit many jobs in one call, if `has_bulk`."""
        raise NotImplementedError

    async def publish(self, number: int) -> None:
        """Commit the event that job `number` waits for, if the system has `Kind.WAITING`."""
        raise NotImplementedError

    async def send(self, number: int, turn: int) -> None:
        """Commit a message for job `number`, if the system has `Kind.CONVERSATION`."""
        raise NotImplementedError

    async def schedule_streaming(self, items: int) -> str:
        """Commit one job and return its id, if the system has `Kind.STREAMING`."""
        raise NotImplementedError

    def follow(self, job_id: str) -> AsyncIterator[float]:
        """The items of that job as they come, until it ends."""
        raise NotImplementedError

    def in_background(self, worker: Coroutine[object, object, object]) -> None:
        """Keep a worker loop running. If it ends, the measurement fails."""
        task = asyncio.create_task(worker)
        task.add_done_callback(lambda ended: self.probe.faults.append(f"a worker ended: {ended!r}"))
        self._tasks.append(task)
