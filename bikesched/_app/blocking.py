"""The blocking face. Each method hands its call to the async one, and waits."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload
from uuid import UUID

from pydantic import JsonValue

from bikesched._app import bridge
from bikesched._app.admin.admin import Admin
from bikesched._app.client import Client
from bikesched._app.handle import JobHandle
from bikesched._app.health import PROBE_TIMEOUT, Health
from bikesched._app.queue import Queue
from bikesched._app.recurring import Recurring
from bikesched._base.arguments import Duration, Key
from bikesched._base.errors import BikeschedError, JobNotFound, UsageError
from bikesched._model.info import JobInfo
from bikesched._model.mailboxes import Mailbox, Start
from bikesched._model.new_jobs import many
from bikesched._model.streams import Item, Retracted, Stream
from bikesched._model.typed import RecurringOptions, ScheduleOptions, TypedEvent, TypedJob, WithOptions
from bikesched._recurrence.rules import Recurrence
from bikesched._store.callers import blocking_adapter

A = ParamSpec("A")
P = TypeVar("P")
R = TypeVar("R")
T = TypeVar("T")
Result = TypeVar("Result", covariant=True)
Target = TypeVar("Target", covariant=True)


class Joining(TypedDict, total=False):
    connection: object  # a psycopg `Connection`, a SQLAlchemy `Session` or `Connection`, or Django's `connection`


class BlockingScheduleOptions(ScheduleOptions, Joining): ...


class BlockingRecurringOptions(RecurringOptions, Joining): ...


class PublishOptions(Joining, total=False):
    idempotency_key: Key | None
    reference: Key | None
    ttl: Duration


class BlockingSendOptions(Joining, total=False):
    idempotency_key: Key | None
    ttl: Duration | None


class _BlockingWrapper(Generic[Target]):
    """Wraps an async object. `target` looks that up for each call, because the node may have been restarted."""

    def __init__(self, client: Client, target: Callable[[Client], Target]) -> None:
        self._client = client
        self._target = target

    def _call(self, method: Callable[..., Awaitable[R]], /, *args: object, **kwargs: object) -> R:
        run: Callable[[Client, bridge.Operation[R]], R] = bridge.call
        if "connection" in (getattr(method, "__kwdefaults__", None) or ()):
            given = kwargs.get("connection")
            if (connection := self._open_transaction() if given is None else given) is not None:
                kwargs["connection"], run = blocking_adapter(connection), bridge.call_in_this_thread
        return run(self._client, lambda started: method(self._target(started), *args, **kwargs))

    def _iterate(self, method: Callable[[Target], AsyncIterator[R]]) -> Iterator[R]:
        """The async iterator, but blocking. One that is dropped half-way is closed by its event loop."""

        async def begin(target: Any) -> AsyncIterator[R]:
            return method(target)

        def values(source: AsyncIterator[R]) -> Iterator[R]:
            while (value := self._call(lambda _: anext(source, None))) is not None:
                yield value

        return values(self._call(begin))

    def _open_transaction(self) -> object:
        find = self._client._open_transaction
        return None if find is None else find()


def _blocking(method: Callable[Concatenate[T, A], Awaitable[R]]) -> Callable[Concatenate[_BlockingWrapper[T], A], R]:
    """The method with its signature and docstring, but blocking."""

    @wraps(method)
    def blocks(self: _BlockingWrapper[T], /, *args: A.args, **kwargs: A.kwargs) -> R:
        return self._call(method, *args, **kwargs)

    return blocks


class BlockingHandle(_BlockingWrapper[JobHandle[Result]]):
    """A `JobHandle` whose methods block."""

    def __init__(self, client: Client, handle: JobHandle[Result]) -> None:
        super().__init__(client, lambda started: JobHandle(started._node, handle.id, handle._result_type, False))
        self.created = handle.created
        self._handle = handle

    def __repr__(self) -> str:
        return f"<BlockingHandle {self.id}>"

    @property
    def id(self) -> UUID:
        """The job's id, a UUIDv7."""
        return self._handle.id

    def result(self, timeout: Duration | None = None) -> Result:
        """Wait for the job to end, and return its result. It raises what `JobHandle.result` does."""
        try:
            result: Result = self._call(JobHandle.result, timeout)
        except JobNotFound:
            if self._open_transaction() is None or not self.created:
                raise
            raise UsageError(
                f"job {self.id} is not committed, so it cannot start. Wait for its result after the atomic() block"
            ) from None
        return result

    def watch(self) -> Iterator[JobInfo]:
        """Yield the job as it is now, and again when it has changed, until it has ended."""
        return self._iterate(JobHandle.watch)

    def stream(self, stream: Stream[T], *, after: str | None = None) -> Iterator[Item[T] | Retracted]:
        """Yield the stream's items as they come, until the job has ended. It raises what `JobHandle.stream` does."""
        return self._iterate(lambda handle: handle.stream(stream, after=after))

    def latest(self, stream: Stream[T]) -> T | None:
        """The stream's last item, or None if it has none."""
        value: T | None = self._call(JobHandle.latest, stream)
        return value

    info = _blocking(JobHandle[object].info)
    cancel = _blocking(JobHandle[object].cancel)
    retry = _blocking(JobHandle[object].retry)
    preview_retry = _blocking(JobHandle[object].preview_retry)
    resolve = _blocking(JobHandle[object].resolve)


class BlockingQueue(_BlockingWrapper[Queue]):
    """A `Queue` whose methods block."""

    pause = _blocking(Queue.pause)
    resume = _blocking(Queue.resume)


class BlockingRecurring(_BlockingWrapper[Recurring]):
    """A `Recurring` whose methods block."""

    @overload
    def set(
        self, job: TypedJob[None, Any], recurrence: Recurrence, **options: Unpack[BlockingRecurringOptions]
    ) -> None: ...
    @overload
    def set(
        self, job: TypedJob[P, Any], recurrence: Recurrence, payload: P, **options: Unpack[BlockingRecurringOptions]
    ) -> None: ...
    @overload
    def set(
        self, job: str, recurrence: Recurrence, payload: object = None, **options: Unpack[BlockingRecurringOptions]
    ) -> None: ...
    def set(self, job: object, recurrence: Recurrence, payload: object = None, **options: Any) -> None:
        """As `Recurring.set`."""
        self._call(Recurring.set, job, recurrence, payload, **options)

    info = _blocking(Recurring.info)
    pause = _blocking(Recurring.pause)
    resume = _blocking(Recurring.resume)
    run_now = _blocking(Recurring.run_now)
    delete = _blocking(Recurring.delete)


class BlockingAdmin(_BlockingWrapper[Admin]):
    """An `Admin` whose methods block."""

    def follow(
        self, job_id: UUID | str, stream: Stream[Any] | str, *, after: str | None = None
    ) -> Iterator[Item[str] | Retracted]:
        """As `Admin.follow`."""
        return self._iterate(lambda admin: admin.follow(job_id, stream, after=after))

    now = _blocking(Admin.now)
    streams = _blocking(Admin.streams)
    jobs = _blocking(Admin.jobs)
    job = _blocking(Admin.job)
    history = _blocking(Admin.history)
    counts = _blocking(Admin.counts)
    suggest = _blocking(Admin.suggest)
    failures = _blocking(Admin.failures)
    held = _blocking(Admin.held)
    nodes = _blocking(Admin.nodes)
    queues = _blocking(Admin.queues)
    groups = _blocking(Admin.groups)
    limits = _blocking(Admin.limits)
    resume_limit = _blocking(Admin.resume_limit)
    recurring = _blocking(Admin.recurring)
    events = _blocking(Admin.events)
    mailboxes = _blocking(Admin.mailboxes)
    messages = _blocking(Admin.messages)
    activity = _blocking(Admin.activity)
    search = _blocking(Admin.search)
    attempts = _blocking(Admin.attempts)
    known = _blocking(Admin.known)
    audit = _blocking(Admin.audit)
    statistics = _blocking(Admin.statistics)
    attention = _blocking(Admin.attention)
    retry = _blocking(Admin.retry)
    preview_retry = _blocking(Admin.preview_retry)
    resolve = _blocking(Admin.resolve)
    select = _blocking(Admin.select)
    schedule = _blocking(Admin.schedule)
    publish = _blocking(Admin.publish)
    send = _blocking(Admin.send)
    discard = _blocking(Admin.discard)
    redeliver = _blocking(Admin.redeliver)
    cancel = _blocking(Admin.cancel)
    run_now = _blocking(Admin.run_now)
    accept_changes = _blocking(Admin.accept_changes)
    delete = _blocking(Admin.delete)
    reencrypt = _blocking(Admin.reencrypt)


class Blocking(_BlockingWrapper[Client]):
    """What `bikesched.sync` is. Any thread may call it, except the one that runs the node's event loop.

    It uses the started node. If there is none, as in a script or a forked child, it connects on first use, runs
    no jobs, and disconnects at exit.
    """

    def __init__(self, client: Client) -> None:
        super().__init__(client, lambda started: started)
        self.admin = BlockingAdmin(client, lambda started: started.admin)

    def start(self, work: bool | None = None) -> None:
        """Start the node on a background thread, for a blocking program that wants to run jobs too."""
        bridge.start(self._client, work)

    def stop(self) -> None:
        """Stop the node that `start` or the first blocking call started. This also happens at exit."""
        bridge.stop(self._client)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def migrate(self) -> None:
        """Create or upgrade the tables, and do nothing else."""
        bridge.run_in_background(self._client.migrate())

    @overload
    def schedule(self, job: TypedJob[None, R], **options: Unpack[BlockingScheduleOptions]) -> BlockingHandle[R]: ...
    @overload
    def schedule(
        self, job: TypedJob[P, R], payload: P, **options: Unpack[BlockingScheduleOptions]
    ) -> BlockingHandle[R]: ...
    @overload
    def schedule(
        self, job: str, payload: object = None, **options: Unpack[BlockingScheduleOptions]
    ) -> BlockingHandle[JsonValue]: ...
    def schedule(self, job: object, payload: object = None, **options: Any) -> BlockingHandle[Any]:
        """As `Bikesched.schedule`. When this returns, the job is committed or part of the transaction."""
        return BlockingHandle(self._client, self._call(type(self._client).schedule, job, payload, **options))

    @overload
    def schedule_many(
        self,
        job: TypedJob[P, R],
        payloads: Iterable[P | WithOptions[P, Any]],
        **options: Unpack[BlockingScheduleOptions],
    ) -> list[BlockingHandle[R]]: ...
    @overload
    def schedule_many(
        self, job: str, payloads: Iterable[object], **options: Unpack[BlockingScheduleOptions]
    ) -> list[BlockingHandle[JsonValue]]: ...
    def schedule_many(self, job: object, payloads: object, **options: Any) -> list[BlockingHandle[Any]]:
        """As `Bikesched.schedule_many`."""
        items = list(many(payloads))  # Iterate in this thread, because a Django queryset, for one, blocks.
        handles = self._call(type(self._client).schedule_many, job, items, **options)
        return [BlockingHandle(self._client, handle) for handle in handles]

    @overload
    def publish(self, event: TypedEvent[None], key: Key, **options: Unpack[PublishOptions]) -> UUID: ...
    @overload
    def publish(self, event: TypedEvent[P], key: Key, payload: P, **options: Unpack[PublishOptions]) -> UUID: ...
    @overload
    def publish(self, event: str, key: Key, payload: object = None, **options: Unpack[PublishOptions]) -> UUID: ...
    def publish(self, event: object, key: Key, payload: object = None, **options: Any) -> UUID:
        """As `Bikesched.publish`."""
        return self._call(type(self._client).publish, event, key, payload, **options)

    @overload
    def send(
        self, mailbox: Mailbox[P], key: Key, message: P, *, start: None = None, **options: Unpack[BlockingSendOptions]
    ) -> UUID: ...
    @overload
    def send(
        self, mailbox: Mailbox[P], key: Key, message: P, *, start: Start[R], **options: Unpack[BlockingSendOptions]
    ) -> BlockingHandle[R]: ...
    @overload
    def send(
        self, mailbox: str, key: Key, message: object = None, *, start: None = None,
        **options: Unpack[BlockingSendOptions],
    ) -> UUID: ...  # fmt: skip
    @overload
    def send(
        self, mailbox: str, key: Key, message: object = None, *, start: Start[R], **options: Unpack[BlockingSendOptions]
    ) -> BlockingHandle[R]: ...
    def send(self, mailbox: object, key: Key, message: object = None, **options: Any) -> UUID | BlockingHandle[Any]:
        """As `Bikesched.send`."""
        sent: UUID | JobHandle[Any] = self._call(type(self._client).send, mailbox, key, message, **options)
        return sent if isinstance(sent, UUID) else BlockingHandle(self._client, sent)

    @overload
    def job(self, job_id: UUID | str, job: TypedJob[Any, R]) -> BlockingHandle[R]: ...
    @overload
    def job(self, job_id: UUID | str, job: str | None = None) -> BlockingHandle[JsonValue]: ...
    def job(self, job_id: UUID | str, job: Any = None) -> BlockingHandle[Any]:
        """As `Bikesched.job`."""
        return BlockingHandle(self._client, self._client.job(job_id, job))

    def queue(self, name: str) -> BlockingQueue:
        """As `Bikesched.queue`."""
        self._client.queue(name)  # a wrong name raises here, not at the first call
        return BlockingQueue(self._client, lambda started: started.queue(name))

    def recurring(self, recurrence_id: Key) -> BlockingRecurring:
        """As `Bikesched.recurring`."""
        self._client.recurring(recurrence_id)
        return BlockingRecurring(self._client, lambda started: started.recurring(recurrence_id))

    def health(self) -> Health:
        """As `Bikesched.health`. A failure to connect on first use is reported as one of the `reasons`."""
        try:
            return bridge.call(self._client, lambda started: started.health(), timeout=2 * PROBE_TIMEOUT)
        except TimeoutError:
            return Health(False, (f"bikesched gave no answer within {2 * PROBE_TIMEOUT:g} s",))
        except BikeschedError as error:
            return Health(False, (str(error),))
