"""The object that an application holds."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Self, TypeVar, Unpack, overload
from uuid import UUID

from pydantic import JsonValue

from bikesched._app.admin import Admin
from bikesched._app.blocking import Blocking
from bikesched._app.handle import JobHandle
from bikesched._app.health import Health, check_health
from bikesched._app.lifecycle import Life, opened, source_of
from bikesched._app.queue import Queue
from bikesched._app.recurring import Recurring
from bikesched._base import arguments as check
from bikesched._base.arguments import Duration, Key
from bikesched._base.errors import UsageError
from bikesched._codec.serialization import Codecs, Serializer
from bikesched._embedded import Embedded
from bikesched._model.new_jobs import EVENT_TTL, JobBuilder, Payloads, ScheduleHook, many
from bikesched._model.observations import EventPublished, JobScheduled, Observer, Observers
from bikesched._model.settings import DEFAULT_MAX_PAYLOAD, MAX_PAYLOAD_CEILING, Settings, queues_of, schema_of
from bikesched._model.typed import ScheduleOptions, TypedEvent, TypedJob
from bikesched._node.node import Application, Node, Resources
from bikesched._run.node_context import Middleware
from bikesched._run.registry import Handlers, check_function
from bikesched._store.callers import CallersConnection
from bikesched._store.connector import ConnectFunction
from bikesched._store.dsn import parse_dsn
from bikesched._store.inserts import FIRST_PART

P = TypeVar("P")
R = TypeVar("R")
M = TypeVar("M", bound=Middleware)
O = TypeVar("O", bound=Observer)  # noqa: E741
H = TypeVar("H", bound=ScheduleHook)


class Bikesched(Handlers):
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
        poll_interval: How often to look for what a lost notification would have told.
        shutdown_timeout: How long `stop()` lets handlers finish.
        retention: How long succeeded and cancelled jobs, and events, are kept. None: for ever.
        failed_retention: The same for failed jobs.
        history: Keep every change of state this long, for `admin.history`.
        statement_timeout: How long a call waits for the database, through an outage too.
        migrate: False makes `start()` only verify the tables.
        listen_dsn: A direct connection for LISTEN, where the database is behind a pooler.
        serializer: Turns values into text and back. The default is `JsonSerializer`.
        max_payload: The most bytes in a stored payload or result.
        resources: Returns an async context manager that is open while this node works; see `job.resources`.
        transaction_connections: How many `job.transaction` steps run at once on this node.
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
        poll_interval: Duration = 10,
        shutdown_timeout: Duration = 25,
        retention: Duration | None = timedelta(days=7),
        failed_retention: Duration | None = timedelta(days=30),
        history: Duration | None = None,
        statement_timeout: Duration = 30,
        migrate: bool = True,
        listen_dsn: str | None = None,
        serializer: Serializer | None = None,
        max_payload: int = DEFAULT_MAX_PAYLOAD,
        resources: Resources | None = None,
        transaction_connections: int = 10,
    ) -> None:
        super().__init__()
        self._source = source_of(database)
        self._listen_dsn = None if listen_dsn is None else parse_dsn(listen_dsn, "listen_dsn")
        self._settings = Settings(
            schema=None if schema is None else schema_of(schema),
            node_name=None if node_name is None else check.name_of(node_name, "node_name"),
            work=check.flag(work, "work"),
            slots=check.integer(slots, "slots"),
            queues=None if queues is None else queues_of(queues),
            node_timeout=check.seconds(node_timeout, "node_timeout", positive=True),
            poll_interval=check.seconds(poll_interval, "poll_interval", positive=True),
            shutdown_timeout=check.seconds(shutdown_timeout, "shutdown_timeout"),
            retention=check.optional_seconds(retention, "retention"),
            failed_retention=check.optional_seconds(failed_retention, "failed_retention"),
            history=check.optional_seconds(history, "history", positive=True),
            statement_timeout=check.seconds(statement_timeout, "statement_timeout", positive=True),
            migrate=check.flag(migrate, "migrate"),
            transaction_connections=check.integer(transaction_connections, "transaction_connections"),
        )
        if resources is not None and not callable(resources):
            raise check.wrong_type("resources", "a function that returns an async context manager", resources)
        codecs = Codecs(serializer, check.integer(max_payload, "max_payload", 1, MAX_PAYLOAD_CEILING))
        self._builder = JobBuilder(codecs, self._typed_job)
        self._middleware: list[Middleware] = []
        self._observers = Observers()
        self._application = Application(
            self._builder, self._handlers, self._failure_handlers, self._middleware, self._observers, resources
        )
        self._life: Life | None = None

    def __repr__(self) -> str:
        where = self._source if not callable(self._source) else "a connection function"
        return f"<Bikesched on {where or 'BIKESCHED_DSN'}>"

    async def start(self, work: bool | None = None) -> None:
        """Connect, create or upgrade the tables, and begin to work. `work` overrides the constructor's."""
        if self._life is not None and not self._life.over:
            raise UsageError("this Bikesched is started already; stop() it first")
        settings = self._settings if work is None else replace(self._settings, work=check.flag(work, "work"))
        self._life = Life(self._application, settings, self._source, self._listen_dsn)
        await self._life.started()

    async def stop(self) -> None:
        """Claim nothing more, let handlers finish for up to `shutdown_timeout`, and hand back the rest."""
        if self._life is not None and not self._life.over:
            await self._life.stop()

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

    async def migrate(self) -> None:
        """Create or upgrade the tables, and do nothing else. It needs no `start()`."""
        async with opened(self._source, self._settings, migrate=True):
            pass

    @overload
    async def schedule(
        self, job: TypedJob[None, R], *, connection: CallersConnection | None = None, **options: Unpack[ScheduleOptions]
    ) -> JobHandle[R]: ...
    @overload
    async def schedule(
        self, job: TypedJob[P, R], payload: P, *,
        connection: CallersConnection | None = None, **options: Unpack[ScheduleOptions],
    ) -> JobHandle[R]: ...  # fmt: skip
    @overload
    async def schedule(
        self, job: str, payload: object = None, *,
        connection: CallersConnection | None = None, **options: Unpack[ScheduleOptions],
    ) -> JobHandle[JsonValue]: ...  # fmt: skip
    async def schedule(self, job: object, payload: object = None, *, connection: object = None, **options: Any) -> Any:
        """Store a job. When this returns it is committed, or with `connection` part of that one's transaction.

        Args:
            delay: Start no sooner than this long from now.
            at: Start no sooner than this.
            priority: Due jobs start by highest priority, and then by due time.
            queue: Overrides the `TypedJob`'s, as do `priority`, `attempts` and `run_timeout`.
            idempotency_key: While a job of this name and key is kept, return that one instead.
            reference: Your own id for what the job is about, to find it by.
            group: Whose `group_concurrency` and `group_rate` it counts against.
            unique_key: Coalesce with the job of this name and key that has not started, or follow the one that has.
            debounce: With `unique_key`: a delay that each call starts anew.
            start_within: Cancel the job if it has not started this long after it was due.
            metadata: JSON values that the handler finds in `job.metadata`.
            connection: An asyncpg connection, or a SQLAlchemy `AsyncSession` or `AsyncConnection`.
        """
        return (await self._schedule(job, (payload,), connection, options))[0]

    @overload
    async def schedule_many(
        self, job: TypedJob[P, R], payloads: Payloads[P], *,
        connection: CallersConnection | None = None, **options: Unpack[ScheduleOptions],
    ) -> list[JobHandle[R]]: ...  # fmt: skip
    @overload
    async def schedule_many(
        self, job: str, payloads: Iterable[object], *,
        connection: CallersConnection | None = None, **options: Unpack[ScheduleOptions],
    ) -> list[JobHandle[JsonValue]]: ...  # fmt: skip
    async def schedule_many(self, job: object, payloads: object, *, connection: object = None, **options: Any) -> Any:
        """Store a job for each payload, all or none. An item may be `JOB.with_options(payload, ...)`."""
        return await self._schedule(job, many(payloads), connection, options)

    @overload
    def job(self, job_id: UUID | str, job: TypedJob[Any, R]) -> JobHandle[R]: ...
    @overload
    def job(self, job_id: UUID | str, job: str | None = None) -> JobHandle[JsonValue]: ...
    def job(self, job_id: UUID | str, job: object = None) -> JobHandle[Any]:
        """A handle on a job that any process scheduled. With its `TypedJob`, the result is typed."""
        typed = None if job is None else self._builder.resolve(job)
        return JobHandle(self._node, check.job_id_of(job_id), getattr(typed, "result_type", Any), False)

    @overload
    async def publish(
        self, event: TypedEvent[None], key: Key, *, idempotency_key: Key | None = None, reference: Key | None = None,
        ttl: Duration = EVENT_TTL, connection: CallersConnection | None = None,
    ) -> UUID: ...  # fmt: skip
    @overload
    async def publish(
        self, event: TypedEvent[P], key: Key, payload: P, *, idempotency_key: Key | None = None,
        reference: Key | None = None, ttl: Duration = EVENT_TTL, connection: CallersConnection | None = None,
    ) -> UUID: ...  # fmt: skip
    @overload
    async def publish(
        self, event: str, key: Key, payload: object = None, *, idempotency_key: Key | None = None,
        reference: Key | None = None, ttl: Duration = EVENT_TTL, connection: CallersConnection | None = None,
    ) -> UUID: ...  # fmt: skip
    async def publish(
        self, event: object, key: Key, payload: object = None, *, idempotency_key: Key | None = None,
        reference: Key | None = None, ttl: Duration = EVENT_TTL, connection: object = None,
    ) -> UUID:  # fmt: skip
        """Store an event for every job that waits for its name and key, now or later. Returns its id.

        Args:
            idempotency_key: While an event of this name, key and idempotency key is kept, return that one's id.
            reference: Your own id for what the event is about.
            ttl: No job takes it after this long. The default is 90 days.
            connection: Make this part of that connection's transaction.
        """
        store = self._node().store
        draft = self._builder.event(event, key, payload, idempotency_key, reference, ttl)
        event_id, holder = UUID(draft.id), await store.publish(draft, connection)
        if holder is not None and holder != event_id:
            return check.job_id_of(holder)
        if self._observers:
            self._observers.tell(EventPublished(event_id, draft.name, draft.key))
        return event_id

    def queue(self, name: str) -> Queue:
        """A handle on a queue, to pause and resume it."""
        return Queue(self._node, name)

    def recurring(self, recurrence_id: Key) -> Recurring:
        """A handle on a recurrence, to set, pause or delete it. One declared on a handler has its job's name as id."""
        return Recurring(self._node, recurrence_id)

    @cached_property
    def admin(self) -> Admin:
        """Finding and mending jobs in bulk, and all else that an operator needs."""
        return Admin(self._node)

    @cached_property
    def sync(self) -> Blocking:
        """The blocking face, for Django, Flask, scripts and threads."""
        return Blocking(self)

    async def health(self) -> Health:
        """Whether this node can do its work, and the reasons if not. It raises nothing, also before `start()`."""
        return await check_health(self._node)

    def middleware(self, fn: M) -> M:
        """Decorate `async def around(job, call_next)`, which wraps each run. The first declared is outermost.

        What it returns is the job's result, so returning without `await call_next()` skips the run.
        """
        check_function(fn, "middleware", "job", "call_next")
        self._middleware.append(fn)
        return fn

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

    async def _schedule(
        self, job: object, items: Iterable[object], connection: object, options: Mapping[str, Any]
    ) -> list[JobHandle[Any]]:
        node, typed = self._node, self._builder.resolve(job)
        store = node().store
        # A payload that is refused late undoes the parts before it, which cannot be done in a caller's transaction.
        jobs = self._builder.jobs(typed, items, options, prepared=FIRST_PART if connection is None else None)
        holders = await store.schedule(jobs, connection) if jobs.ids else None
        result_type = getattr(typed, "result_type", Any)
        handles: list[JobHandle[Any]] = [JobHandle(node, job_id, result_type, True) for job_id in jobs.ids]
        if holders is not None:
            for n, holder in enumerate(holders):
                if holder is not None and holder.hex != jobs.ids[n]:
                    handles[n] = JobHandle(node, holder, result_type, False)
        if self._observers:
            for handle, chosen in zip(handles, jobs.options, strict=True):
                if handle.created:
                    self._observers.tell(JobScheduled(handle.id, chosen.name, chosen.queue))
        return handles

    def _node(self) -> Node:
        life = self._life
        if life is None or life.node is None or life.over:
            raise UsageError(
                "this Bikesched is not started: await bikesched.start() first, or pass bikesched.lifespan to your app"
            )
        if life.loop is not asyncio.get_running_loop():
            raise UsageError(
                "this Bikesched was started on another event loop, and can be awaited only there. "
                "From other threads, use bikesched.sync"
            )
        return life.node

    def _typed_job(self, name: str) -> TypedJob[Any, Any] | None:
        handler = self._handlers.get(name)
        return None if handler is None else handler.job

    def _handlers_changed(self) -> None:
        life = self._life
        if life is not None and not life.over and life.node is not None and life.node.worker is not None:
            life.loop.call_soon_threadsafe(life.node.worker.wake)


def payload_type_of(bikesched: Bikesched, name: str) -> object:
    """For the faces that take a job's name and its payload as text."""
    job = bikesched._typed_job(name)
    return Any if job is None else job.payload_type
