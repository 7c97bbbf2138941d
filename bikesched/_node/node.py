"""One node from start to stop."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from uuid import UUID

import anyio

from bikesched._model.ids import new_id
from bikesched._model.new_jobs import JobBuilder
from bikesched._model.observations import Observers
from bikesched._model.settings import Settings
from bikesched._node.listen import Listener
from bikesched._node.results import Results
from bikesched._node.worker import LAST_WORDS, Worker, poll_interval
from bikesched._run.node_context import Middleware, NodeContext
from bikesched._run.registry import FailureHandler, Handler
from bikesched._run.run import Run
from bikesched._store.connector import Connector
from bikesched._store.database import Database
from bikesched._store.jobs import JobStore
from bikesched._store.lanes import LaneKey
from bikesched._store.steps import StepStore

logger = logging.getLogger("bikesched")

Resources = Callable[[], AbstractAsyncContextManager[object]]


@dataclass(slots=True)
class Application:
    """What the user has declared. It outlasts any one node, and may grow while one runs."""

    builder: JobBuilder
    handlers: Mapping[str, Handler]
    failure_handlers: Mapping[str | None, FailureHandler]
    middleware: Sequence[Middleware]
    observers: Observers
    resources: Resources | None


class Node:
    def __init__(self, application: Application, settings: Settings, database: Database, listen_to: Connector) -> None:
        self.id = UUID(new_id())
        self.loop = asyncio.get_running_loop()
        self.settings = settings
        self.database = database
        self.store = JobStore(database.for_callers, database.callers, settings.statement_timeout, settings.history)
        self.results = Results(database.for_engine, self._poll_interval)
        self.context = NodeContext(
            settings.node_name or socket.gethostname(), settings.node_timeout, database,
            StepStore(database.for_engine, self.id, settings.history, settings.slots), application.builder,
            application.handlers, application.failure_handlers, application.middleware, application.observers,
        )  # fmt: skip
        channels = [f"{database.channel}_ended", *([database.channel] if settings.work else [])]
        self.listener = Listener(listen_to, database, channels, settings.node_timeout, self._hear, self._look_again)
        self.worker = Worker(self.context, settings, self.id, lambda: self.listener.hearing) if settings.work else None
        self._resources = application.resources
        self._needs_listener = asyncio.Event()
        if self.worker is not None:
            self.store.after_write = self.worker.after_write
            self.store.insert_and_claim = self.worker.dispatcher.insert_and_claim
            self.worker.dispatcher.after_outcomes = self._after_outcomes

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enter and leave this in one task."""
        async with AsyncExitStack() as stack:
            # First in and last out, since opening and closing the resources may wait for a result.
            await stack.enter_async_context(self.results.serving())
            stack.callback(self.listener.close)
            stack.push_async_callback(self.context.steps.close)
            stack.push_async_callback(self.store.close, LAST_WORDS)
            if (worker := self.worker) is not None:
                if self._resources is not None:
                    resources = AsyncExitStack()
                    self.context.resources = await resources.enter_async_context(self._resources())
                    stack.push_async_callback(self._close_in_time, resources)
                await self.listener.connect()
                self.listen()
                stack.push_async_callback(worker.leave)
                await worker.start()
            async with anyio.create_task_group() as services:
                services.start_soon(self._listen_when_needed)
                for service in worker.services if worker else ():
                    services.start_soon(service.run, name=f"bikesched {type(service).__name__}")
                try:
                    yield
                    if worker is not None:
                        await worker.drain()
                finally:
                    # A loop that ends cancels every task. Handlers that this fails must not be charged an attempt.
                    if worker is not None:
                        worker.dispatcher.close()
                services.cancel_scope.cancel()

    @property
    def works(self) -> bool:
        """Whether the node runs jobs, and does not only schedule them."""
        return self.worker is not None

    @property
    def stopping(self) -> bool:
        return self.context.stopping

    @property
    def cut_off(self) -> bool:
        """Whether heartbeats have failed for so long that the node claims nothing."""
        return self.worker is not None and not self.worker.heartbeat.lease_holds()

    @property
    def dispatching(self) -> bool:
        """Whether a statement that finishes or claims jobs is under way."""
        return self.worker is not None and bool(self.worker.dispatcher.exchanges)

    @property
    def idle(self) -> bool:
        """Whether no job is running, being claimed, or waiting for its outcome to be stored."""
        return not (self.running_jobs() or self.dispatching)

    def running_jobs(self) -> set[UUID]:
        """The jobs that are claimed, and whose outcomes are not yet stored. Safe to call from any thread."""
        return set(self.worker.dispatcher.runs) if self.worker is not None else set()

    def awaited_jobs(self) -> set[UUID]:
        """The jobs whose results callers are waiting for. Safe to call from any thread."""
        return set(self.results.watches)

    def takes(self, lane: LaneKey) -> bool:
        """Whether the node claims jobs of that lane."""
        return self.worker is not None and self.worker.dispatcher._limits_of(lane.name, lane.queue) is not None

    def wake(self) -> None:
        """Store any new handlers, and poll for jobs, timers and recurrences. Safe to call from any thread."""
        if self.worker is not None:
            self.loop.call_soon_threadsafe(self.worker.wake)

    def listen(self) -> None:
        """A node that only schedules does not listen: every notification costs each listener a transaction."""
        self._needs_listener.set()

    async def _close_in_time(self, resources: AsyncExitStack) -> None:
        patience = max(self.settings.shutdown_timeout, LAST_WORDS)
        try:
            async with asyncio.timeout(patience) as limit:  # an anyio scope could not span the resources' own
                await resources.aclose()
        except TimeoutError:
            if not limit.expired():
                raise
            logger.error("the resources did not close within %g s, and were interrupted", patience)

    async def _listen_when_needed(self) -> None:
        await self._needs_listener.wait()
        await self.listener.run()

    def _poll_interval(self) -> float:
        return poll_interval(self.settings, self.listener.hearing)

    def _hear(self, word: str, arguments: list[str]) -> None:
        if word == "ended":
            if self.results.watches:
                self.results.look_at(map(UUID, arguments))
        elif self.worker is not None:
            self.worker.hear(word, arguments)

    def _look_again(self) -> None:
        self.results.look_at(self.results.watches)
        if self.worker is not None:
            self.worker.wake()

    def _after_outcomes(self, runs: list[Run]) -> None:
        if self.results.watches:
            self.results.look_at(run.id for run in runs)
        assert self.worker is not None
        self.worker.after_write()
