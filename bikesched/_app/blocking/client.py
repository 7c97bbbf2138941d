"""What `bikesched.sync` is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self, TypeVar, Unpack, overload
from uuid import UUID

from pydantic import JsonValue

from bikesched._app import bridge
from bikesched._app.blocking.admin import BlockingAdmin
from bikesched._app.blocking.handles import BlockingHandle, BlockingQueue, BlockingRecurring
from bikesched._app.blocking.wrapper import BlockingWrapper, Joining
from bikesched._app.client import Client
from bikesched._app.handle import JobHandle
from bikesched._app.health import PROBE_TIMEOUT, Health
from bikesched._base.arguments import Duration, Key
from bikesched._base.errors import BikeschedError
from bikesched._model.mailboxes import Mailbox, Start
from bikesched._model.new_jobs import many
from bikesched._model.typed import ScheduleOptions, TypedEvent, TypedJob, WithOptions

P = TypeVar("P")
R = TypeVar("R")


class BlockingScheduleOptions(ScheduleOptions, Joining): ...


class PublishOptions(Joining, total=False):
    idempotency_key: Key | None
    reference: Key | None
    ttl: Duration


class BlockingSendOptions(Joining, total=False):
    idempotency_key: Key | None
    ttl: Duration | None


class Blocking(BlockingWrapper[Client]):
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
