"""absurd-sdk, with the schema that absurdctl ships."""

import asyncio
from functools import partial
from itertools import cycle
from typing import cast

from absurd_sdk import AsyncAbsurd, AsyncTaskContext
from absurdctl import BUNDLED_SCHEMA_SQL  # type: ignore[import-untyped]
from psycopg import AsyncConnection

from benchmarks.server import connected
from benchmarks.systems.base import CONNECTIONS, SLOTS, STEPS, Fields, Kind, System, fields, increment

LOOPS = 4
POLL_INTERVAL = 0.01


class Adapter(System):
    tuning = (
        "4 worker loops of 25 that poll every 10 ms, 10 connections for callers; "
        "a parent has a queue and a slot of its own, and spawns all its children in one step"
    )
    kinds = frozenset({Kind.PLAIN, Kind.STEPS, Kind.WAITING, Kind.PARENT})
    has_bulk = False
    stored_sql = "SELECT count(*) FROM absurd.t_jobs"
    succeeded_sql = """
        SELECT (SELECT count(*) FROM absurd.t_jobs WHERE state = 'completed')
             + (SELECT count(*) FROM absurd.t_parents WHERE state = 'completed')"""
    waiting_sql = "SELECT count(*) FROM absurd.t_jobs WHERE state = 'sleeping'"

    async def install(self) -> None:
        async with connected(self.dsn) as connection:
            await connection.execute(BUNDLED_SCHEMA_SQL)
            await connection.execute("SELECT absurd.create_queue('jobs'), absurd.create_queue('parents')")

    async def connect(self) -> None:
        self.queue = "parents" if self.kind is Kind.PARENT else "jobs"
        self.clients = cycle([await self._client("jobs") for _ in range(CONNECTIONS)])

    async def work(self) -> None:
        handlers = {
            Kind.PLAIN: self._plain,
            Kind.STEPS: self._steps,
            Kind.WAITING: self._waiting,
            Kind.PARENT: self._child,
        }
        loops = [("jobs", handlers[self.kind], SLOTS // LOOPS)] * LOOPS
        if self.kind is Kind.PARENT:
            loops.append(("parents", self._parent, 1))
        for queue, handler, slots in loops:
            client = await self._client(queue)
            client.register_task("job")(handler)
            self.in_background(client.start_worker(concurrency=slots, poll_interval=POLL_INTERVAL))

    async def schedule(self, number: int) -> None:
        await next(self.clients).spawn("job", fields(number), queue=self.queue)

    async def publish(self, number: int) -> None:
        await next(self.clients).emit_event(f"event-{number}", fields(number))

    async def _client(self, queue: str) -> AsyncAbsurd:
        return AsyncAbsurd(await AsyncConnection.connect(self.dsn, autocommit=True), queue_name=queue)

    async def _plain(self, payload: Fields, context: AsyncTaskContext) -> None:
        self.probe.plain(payload["text"])

    async def _steps(self, payload: Fields, context: AsyncTaskContext) -> None:
        self.probe.begin()
        value = 0
        for name in STEPS:
            value = await context.step(name, partial(increment, value))
        self.probe.stepped(value)

    async def _waiting(self, payload: Fields, context: AsyncTaskContext) -> None:
        event = cast(Fields, await context.await_event(f"event-{payload['number']}"))
        self.probe.resumed(payload["number"], event["number"])

    async def _parent(self, payload: Fields, context: AsyncTaskContext) -> None:
        async def spawn(number: int) -> str:
            key = f"{context.task_id}-{number}"
            child = await next(self.clients).spawn("job", fields(number), queue="jobs", idempotency_key=key)
            return str(child["task_id"])

        children = await context.step("spawn", lambda: asyncio.gather(*map(spawn, range(payload["number"]))))
        results = [(await context.await_task_result(child, queue_name="jobs")).result for child in children]
        self.probe.collected(payload["number"], results)

    async def _child(self, payload: Fields, context: AsyncTaskContext) -> object:
        return payload["number"]
