"""The object that an application holds."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, Self, TypeVar

from bikesched._app.blocking.client import Blocking
from bikesched._app.client import Client
from bikesched._app.config import Config, listen_source_of, source_of
from bikesched._app.lifecycle import Lifecycle
from bikesched._base import arguments as check
from bikesched._base.arguments import Duration
from bikesched._base.errors import WrongType
from bikesched._codec.serialization import Codecs, Serializer
from bikesched._embedded import Embedded
from bikesched._model.new_jobs import JobBuilder, ScheduleHook
from bikesched._model.observations import Observer, Observers
from bikesched._model.settings import DEFAULT_MAX_PAYLOAD, MAX_PAYLOAD_CEILING, Settings, queues_of, schema_of
from bikesched._model.typed import TypedJob
from bikesched._node.node import Application, Resources
from bikesched._run.execution import handler_mode
from bikesched._run.node_context import Middleware
from bikesched._run.registry import Handlers, check_function
from bikesched._run.workers.hooks import BlockingWrapper, WorkerHooks
from bikesched._store.connector import ConnectFunction

M = TypeVar("M", bound=Middleware)
O = TypeVar("O", bound=Observer)  # noqa: E741
H = TypeVar("H", bound=ScheduleHook)
W = TypeVar("W", bound=BlockingWrapper)
S = TypeVar("S", bound=Callable[[], object])


class Bikesched(Client, Handlers):
    """A scheduler, and one node of it. The constructor does no I/O; `start()` connects.

    Args:
        database: A DSN, an async function that returns a new asyncpg connection, or `Embedded(folder)`.
            None: the DSN in `BIKESCHED_DSN`, read at `start()`.
        schema: Where the `bikesched_*` tables are. None: the connection's default schema.
        node_name: For logs and the UI. None: the host name.
        work: False makes a node that only schedules, publishes and administers.
        slots: How many handlers run at once on this node.
        queues: The queues that this node works on. None: all.
        node_timeout: A node that is silent this long is dead, and its jobs go to others.
        stall_timeout: A node whose event loop is blocked this long gives up its jobs. "auto": ten times
            `node_timeout`. None: never.
        poll_interval: How often to poll for jobs, in case a notification was lost.
        shutdown_timeout: How long `stop()` lets handlers finish.
        retention: How long succeeded and cancelled jobs, and events, are kept. None: for ever.
        failed_retention: The same for failed jobs.
        history: Keep every change of state this long, for `admin.history`.
        statement_timeout: How long a call waits for the database, including during an outage.
        migrate: False makes `start()` only verify the tables.
        listen_dsn: A DSN or a connection function for LISTEN, which goes direct where the database is behind a pooler.
        serializer: Turns values into text and back. The default is `JsonSerializer`; `Encrypted` encrypts.
        max_payload: The most bytes in a stored payload or result.
        resources: Returns an async context manager that is open while this node works; see `job.resources`.
        transaction_connections: How many `job.transaction` steps run at once on this node.
        threads: How many blocking functions run at once on this node. None: as many as its slots ask for.
        processes: How many functions with `process=True` run at once on this node. None: one for each core.
    """

    def __init__(
        self,
        database: str | ConnectFunction | Embedded | None = None,
        *,
        schema: str | None = None,
        node_name: str | None = None,
        work: bool = True,
        slots: int = 100,
        queues: Iterable[str] | None = None,
        node_timeout: Duration = 30,
        stall_timeout: Duration | Literal["auto"] | None = "auto",
        poll_interval: Duration = 10,
        shutdown_timeout: Duration = 25,
        retention: Duration | None = timedelta(days=7),
        failed_retention: Duration | None = timedelta(days=30),
        history: Duration | None = None,
        statement_timeout: Duration = 30,
        migrate: bool = True,
        listen_dsn: str | ConnectFunction | None = None,
        serializer: Serializer | None = None,
        max_payload: int = DEFAULT_MAX_PAYLOAD,
        resources: Resources | None = None,
        transaction_connections: int = 10,
        threads: int | None = None,
        processes: int | None = None,
    ) -> None:
        Handlers.__init__(self)
        source = source_of(database)
        listen_source = listen_source_of(listen_dsn)
        node_timeout = check.seconds(node_timeout, "node_timeout", positive=True)
        if stall_timeout == "auto":
            stall_timeout = 10 * node_timeout
        else:
            stall_timeout = check.optional_seconds(stall_timeout, "stall_timeout", positive=True)
        settings = Settings(
            schema=None if schema is None else schema_of(schema),
            node_name=None if node_name is None else check.name_of(node_name, "node_name"),
            work=check.flag(work, "work"),
            slots=check.integer(slots, "slots"),
            queues=None if queues is None else queues_of(queues),
            node_timeout=node_timeout,
            stall_timeout=stall_timeout,
            poll_interval=check.seconds(poll_interval, "poll_interval", positive=True),
            shutdown_timeout=check.seconds(shutdown_timeout, "shutdown_timeout"),
            retention=check.optional_seconds(retention, "retention"),
            failed_retention=check.optional_seconds(failed_retention, "failed_retention"),
            history=check.optional_seconds(history, "history", positive=True),
            statement_timeout=check.seconds(statement_timeout, "statement_timeout", positive=True),
            migrate=check.flag(migrate, "migrate"),
            transaction_connections=check.integer(transaction_connections, "transaction_connections"),
            threads=check.optional_integer(threads, "threads"),
            processes=check.optional_integer(processes, "processes"),
        )
        if resources is not None and not callable(resources):
            raise check.wrong_type("resources", "a function that returns an async context manager", resources)
        codecs = Codecs(serializer, check.integer(max_payload, "max_payload", 1, MAX_PAYLOAD_CEILING))
        builder = JobBuilder(codecs, self._typed_job)
        self._middleware: list[Middleware] = []
        observers = Observers(texts=codecs.texts)
        application = Application(
            builder, self._handlers, self._failure_handlers, self._middleware, observers, resources, WorkerHooks()
        )
        Client.__init__(self, Lifecycle(application, Config(source, listen_source, settings, resources)))

    def __repr__(self) -> str:
        source = self._lifecycle.config.source
        where = "a connection function" if callable(source) else source
        return f"<Bikesched on {where or 'BIKESCHED_DSN'}>"

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For `FastAPI(lifespan=bikesched.lifespan)`, and any other ASGI framework that takes one."""
        async with self:
            yield

    async def cleanup_ctx(self, app: object) -> AsyncIterator[None]:
        """For aiohttp's `app.cleanup_ctx.append(bikesched.cleanup_ctx)`."""
        async with self:
            yield

    @cached_property
    def sync(self) -> Blocking:
        """The blocking face, for Django, Flask, scripts and threads."""
        return Blocking(self)

    def middleware(self, fn: M) -> M:
        """Decorate `async def around(job, call_next)`, which wraps each run. The first declared is outermost.

        What it returns is the job's result, so returning without `await call_next()` skips the run.
        """
        check_function(fn, "middleware", "job", "call_next")
        if handler_mode(fn) != "loop":
            raise WrongType("middleware must be an async function, `async def f(job, call_next)`")
        self._middleware.append(fn)
        return fn

    def wrap_blocking(self, wrapper: W) -> W:
        """Enter the context manager `wrapper()` around each blocking function, in its thread or process.

        That covers handlers, steps, fallbacks, compensations and failure handlers. The first declared is outermost.
        """
        check_function(wrapper, "a wrapper of blocking functions")
        self._lifecycle.application.worker_hooks.wrappers.append(wrapper)
        return wrapper

    def on_process_start(self, setup: S) -> S:
        """Call `setup()` in each new worker process, before it loads any function of a job."""
        check_function(setup, "the setup of a worker process")
        self._lifecycle.application.worker_hooks.process_setup.append(setup)
        return setup

    def observe(self, callback: O) -> O:
        """Call `callback(record)` after each change that this process makes. Its errors are logged, and harm no job."""
        self._observers.add(callback)
        return callback

    def on_schedule(self, hook: H) -> H:
        """Call `hook(job_name)` wherever jobs are scheduled, children too. It returns metadata for them, or None."""
        if not callable(hook):
            raise check.wrong_type("hook", "a function", hook)
        self._builder.hooks.append(hook)
        return hook

    def _typed_job(self, name: str) -> TypedJob[Any, Any] | None:
        handler = self._handlers.get(name)
        return None if handler is None else handler.job

    def _handlers_changed(self) -> None:
        if (node := self._lifecycle.node_if_started()) is not None:
            node.wake()
