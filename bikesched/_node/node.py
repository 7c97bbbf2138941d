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
from bikesched._node.heartbeat import Watchdog
from bikesched._node.services.feeds import Feeds
from bikesched._node.services.results import Results
from bikesched._node.worker import CLEANUP_TIMEOUT, Worker, poll_interval
from bikesched._run.abandoned_threads import wait_for_earlier_attempt
from bikesched._run.execution import Executor
from bikesched._run.handler import FailureHandler, Handler
from bikesched._run.node_context import Middleware, NodeContext
from bikesched._run.process_checks import check_process_handlers
from bikesched._run.run import Run
from bikesched._run.workers.hooks import WorkerHooks
from bikesched._store.connector import Connector
from bikesched._store.database import Database
from bikesched._store.jobs import JobStore
from bikesched._store.lanes import LaneKey
from bikesched._store.limit_reserves import Reserves
from bikesched._store.limits import LimitStore
from bikesched._store.listener import Listener
from bikesched._store.notifications import JobsEnded, Notification, StreamsChanged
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
    worker_hooks: WorkerHooks
    watchdog: Watchdog | None = None  # `bikesched worker` has one


class Node:
    def __init__(self, application: Application, settings: Settings, database: Database, listen_to: Connector) -> None:
        self.id = UUID(new_id())
        self.loop = asyncio.get_running_loop()
        self.settings = settings
        self.database = database
        self.results = Results(database.for_engine, self._poll_interval)
        self.context = NodeContext(
            self.id, settings.node_name or socket.gethostname(), settings.node_timeout, database,
            StepStore(database, self.id, settings.history, settings.slots), application.builder,
            application.handlers, application.failure_handlers, application.middleware, application.observers,
            Executor(settings.threads, settings.processes, application.worker_hooks, wait_for_earlier_attempt),
            Reserves(LimitStore(database.for_engine, self.id, settings.node_timeout), settings.slots),
        )  # fmt: skip
        self.feeds = Feeds(database.for_engine, lambda: settings.poll_interval if self.listener.receiving else None)
        self.context.steps.on_emitted = self.feeds.check
        self.listener = Listener(
            listen_to, database, self.id, settings.work, settings.node_timeout, self._on_notification, self._catch_up
        )
        self.worker = (
            Worker(self.context, settings, self.id, self.listener, self._on_outcomes, application.watchdog)
            if settings.work
            else None
        )
        self.store = JobStore(
            database, settings.statement_timeout, settings.history, self.worker, application.builder.codecs
        )
        self._resources = application.resources
        self._needs_listener = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enter and leave this in one task."""
        async with AsyncExitStack() as stack:
            # Results start first and stop last, since opening and closing the resources may wait for a result.
            await stack.enter_async_context(self.results.serving())
            await stack.enter_async_context(self.feeds.serving())
            stack.callback(self.listener.close)
            stack.push_async_callback(self.context.steps.close)
            stack.push_async_callback(self.store.close, CLEANUP_TIMEOUT)
            if (worker := self.worker) is not None:
                stack.push_async_callback(self.context.executor.close)
                await check_process_handlers(self.context)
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
                    # A closing loop cancels every task. Hand the jobs back first, so that this costs no attempt.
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
        return self.worker is not None and not self.worker.lease.holds()

    @property
    def dispatching(self) -> bool:
        """Whether a statement that finishes or claims jobs is under way."""
        return self.worker is not None and bool(self.worker.dispatcher.in_flight)

    @property
    def idle(self) -> bool:
        """Whether no job is running, being claimed, or waiting for its outcome to be stored."""
        return not (self.running_jobs() or self.dispatching)

    @property
    def key_problem(self) -> str | None:
        """A sentence if it has lately left a job to others for lack of a key."""
        return None if self.worker is None else self.worker.dispatcher.left_jobs.problem

    def setbacks(self) -> list[str]:
        """A sentence for each loop that keeps failing or makes no progress."""
        pools = self.database.for_engine, self.database.for_transactions
        services = self.results, self.feeds, *(self.worker.services if self.worker is not None else ())
        failing = [reason for owners in (pools, services) for owner in owners for reason in owner.failing.reasons()]
        return failing + (self.worker.stuck.problems() if self.worker is not None else [])

    def running_jobs(self) -> set[UUID]:
        """The jobs that are claimed, and whose outcomes are not yet stored. Safe to call from any thread."""
        return set(self.worker.dispatcher.runs) if self.worker is not None else set()

    def awaited_jobs(self) -> set[UUID]:
        """The jobs whose results callers are waiting for. Safe to call from any thread."""
        return set(self.results.watches)

    def takes(self, lane: LaneKey) -> bool:
        """Whether the node claims jobs of that lane."""
        return self.worker is not None and self.worker.dispatcher.limits_of(lane.name, lane.queue) is not None

    def wake(self) -> None:
        """Store any new handlers, and poll for jobs, timers and recurrences. Safe to call from any thread."""
        if self.worker is not None:
            self.loop.call_soon_threadsafe(self.context.limits.close_all)
            self.loop.call_soon_threadsafe(self.worker.wake)

    async def delete_expired(self) -> None:
        """Do a round of retention now, and return when it is complete."""
        if self.worker is not None:
            await self.worker.retention.work()

    def listen(self) -> None:
        """Start listening. A node that only schedules defers this: a NOTIFY costs each listener a transaction."""
        self._needs_listener.set()

    async def _close_in_time(self, resources: AsyncExitStack) -> None:
        timeout = max(self.settings.shutdown_timeout, CLEANUP_TIMEOUT)
        try:
            # Not an anyio scope: those must nest, and closing may leave scopes that the resources entered earlier.
            async with asyncio.timeout(timeout) as limit:
                await resources.aclose()
        except TimeoutError:
            if not limit.expired():
                raise
            logger.error("the resources did not close within %g s, and were interrupted", timeout)

    async def _listen_when_needed(self) -> None:
        await self._needs_listener.wait()
        await self.listener.run()

    def _poll_interval(self) -> float:
        return poll_interval(self.settings, self.listener)

    def _on_notification(self, notification: Notification) -> None:
        if isinstance(notification, JobsEnded):
            if self.results.watches or self.feeds.readers:
                ids = list(notification.ids)
                self.results.check(ids)
                self.feeds.check(ids)
        elif isinstance(notification, StreamsChanged):
            self.feeds.check(notification.ids)
        elif self.worker is not None:
            self.worker.on_notification(notification)

    def _catch_up(self) -> None:
        """Poll for whatever missed notifications would have said."""
        self.results.check(self.results.watches)
        self.feeds.check(self.feeds.by_job)
        if self.worker is not None:
            self.worker.wake()

    def _on_outcomes(self, runs: list[Run]) -> None:
        if self.results.watches:
            self.results.check(run.id for run in runs)
        if self.feeds.readers:
            self.feeds.check(run.id for run in runs)
        if (memory := self.context.steps.memory).budget.held:
            for run in runs:
                memory.release(run.id)
        self.store.after_write()
