"""The async calls of a `Bikesched`. They are apart from it so that the blocking face can wrap them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Self, TypeVar, Unpack, overload
from uuid import UUID

from pydantic import JsonValue

from bikesched._app.admin.admin import Admin
from bikesched._app.handle import JobHandle
from bikesched._app.health import Health, check_health
from bikesched._app.lifecycle import Lifecycle
from bikesched._app.queue import Queue
from bikesched._app.recurring import Recurring
from bikesched._app.sending import Sending
from bikesched._base import arguments as check
from bikesched._base.arguments import Duration, Key
from bikesched._model.audit import Stored
from bikesched._model.new_jobs import EVENT_TTL, NewEvent, Payloads, many
from bikesched._model.observations import EventPublished, JobScheduled
from bikesched._model.typed import ScheduleOptions, TypedEvent, TypedJob
from bikesched._store.callers import CallersConnection
from bikesched._store.inserts import FIRST_PART

P = TypeVar("P")
R = TypeVar("R")


class Client(Sending):
    """The base of `Bikesched` that starts its node, schedules, publishes and administers."""

    # Set by a framework: gives the connection of the calling thread's open transaction, which blocking calls join.
    _open_transaction: Callable[[], object] | None = None

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._node = lifecycle.node
        self._builder = lifecycle.application.builder
        self._observers = lifecycle.application.observers

    async def start(self, work: bool | None = None) -> None:
        """Connect, create or upgrade the tables, and begin to work. `work` overrides the constructor's."""
        await (self._lifecycle.controller or self._lifecycle).start(work)

    async def stop(self) -> None:
        """Claim nothing more, let handlers finish for up to `shutdown_timeout`, and hand back the rest."""
        await (self._lifecycle.controller or self._lifecycle).stop()

    async def migrate(self) -> None:
        """Create or upgrade the tables, and do nothing else. It needs no `start()`."""
        async with self._lifecycle.config.open_database(migrate=True):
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
            group: Whose `group_concurrency` and `group_rate` it counts against, and whose turn it takes under `fair`.
            unique_key: Coalesce with the job of this name and key that has not started, or follow the one that has.
            debounce: With `unique_key`: a delay that each call starts anew.
            debounce_limit: The longest that `debounce` may put the job off, from the call that made it.
            start_within: Cancel the job if it has not started this long after it was due.
            metadata: JSON values that the handler finds in `job.metadata`.
            connection: An async connection of asyncpg, psycopg or SQLAlchemy, or an `AsyncSession`. `bikesched.sync`
                takes the blocking ones, and Django's.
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
        new_event = self._builder.event(event, key, payload, idempotency_key, reference, ttl)
        return (await self._publish(new_event, connection)).id

    def queue(self, name: str) -> Queue:
        """A handle on a queue, to pause and resume it."""
        return Queue(self._node, name)

    def recurring(self, recurrence_id: Key) -> Recurring:
        """A handle on a recurrence, to set, pause or delete it. One declared on a handler has its job's name as id."""
        return Recurring(self._node, recurrence_id)

    @cached_property
    def admin(self) -> Admin:
        """The operator's API: find jobs, inspect them, and retry, cancel or delete them in bulk."""
        return Admin(self._node, self._schedule, self._publish, self._send)

    async def health(self) -> Health:
        """Whether this node can do its work, and the reasons if not. It raises nothing, also before `start()`."""
        return await check_health(self._node)

    async def _schedule(
        self, job: object, items: Iterable[object], connection: object, options: Mapping[str, Any]
    ) -> list[JobHandle[Any]]:
        node, typed = self._node, self._builder.resolve(job)
        store = node().store
        # A large batch is serialized while it is sent, and a bad payload rolls it back. We cannot roll back a
        # caller's transaction, so there every payload is serialized first.
        jobs = self._builder.jobs(typed, items, options, prepared=FIRST_PART if connection is None else None)
        existing_ids = await store.schedule(jobs, connection) if jobs.ids else None
        result_type = getattr(typed, "result_type", Any)
        handles: list[JobHandle[Any]] = [JobHandle(node, job_id, result_type, True) for job_id in jobs.ids]
        if existing_ids is not None:
            for n, existing in enumerate(existing_ids):
                if existing is not None and existing.hex != jobs.ids[n]:
                    handles[n] = JobHandle(node, existing, result_type, False)
        if self._observers:
            for handle, chosen in zip(handles, jobs.options, strict=True):
                if handle.created:
                    self._observers.tell(JobScheduled(handle.id, chosen.name, chosen.queue))
        return handles

    async def _publish(self, new_event: NewEvent, connection: object) -> Stored:
        event_id, existing = UUID(new_event.id), await self._node().store.publish(new_event, connection)
        if existing is not None and existing != event_id:
            return Stored(check.job_id_of(existing), created=False)
        if self._observers:
            self._observers.tell(EventPublished(event_id, new_event.name, new_event.key))
        return Stored(event_id, created=True)

    def _unstarted_copy(self) -> Self:
        """A copy with the same handlers and config, which starts and stops a node of its own."""
        duplicate = copy.copy(self)
        for name in vars(self).keys() & dir(type(self)):  # Cached properties and patches are bound to the original.
            delattr(duplicate, name)
        Client.__init__(duplicate, Lifecycle(self._lifecycle.application, self._lifecycle.config))
        return duplicate
