"""Scheduling, publishing and sending by hand: trimmed, audited and safe to submit twice."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack
from uuid import UUID

from bikesched._app.admin.filters import name_of, trimmed
from bikesched._app.admin.overview import AdminOverview
from bikesched._app.admin.reading import mailbox_and_key
from bikesched._app.handle import JobHandle
from bikesched._base.arguments import Duration, Key, flag, job_id_of
from bikesched._base.errors import InvalidArgument
from bikesched._model.audit import AuditKind, Call, Stored
from bikesched._model.mailboxes import Mailbox, NewMessage, Start, new_message
from bikesched._model.new_jobs import EVENT_TTL, NewEvent
from bikesched._model.typed import ScheduleOptions, TypedEvent, TypedJob
from bikesched._node.node import Node
from bikesched._store.audit import is_recorded, record_action

New = TypeVar("New", NewEvent, NewMessage)

Schedule = Callable[[object, Iterable[object], object, Mapping[str, Any]], Awaitable[list[JobHandle[Any]]]]
Publish = Callable[[NewEvent, object], Awaitable[Stored]]
Send = Callable[[NewMessage, object], Awaitable[tuple[Stored, Stored | None]]]


class AdminProducing(AdminOverview):
    """The calls of `Admin` that store a job, an event or a message, or discard or redeliver messages."""

    def __init__(self, node: Callable[[], Node], schedule: Schedule, publish: Publish, send: Send) -> None:
        super().__init__(node)
        self._schedule = schedule
        self._publish = publish
        self._send = send

    async def schedule(
        self,
        job: str | TypedJob[Any, Any],
        payload: object = None,
        *,
        actor: str | None = None,
        token: Key | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> Stored:
        """As `Bikesched.schedule`. Calls with the same `token`, job and payload store one job, and return the same."""
        node, given = self._node(), {name: trimmed(value) for name, value in options.items()}
        job = trimmed(job) or job
        name, key = name_of(job, "job"), given.get("idempotency_key")
        what = name, payload, key, given.get("reference"), given.get("queue"), given.get("group")
        call = Call.of(actor, node.context.node_name, token, "schedule", *what)
        by_token = key is None and token is not None
        [handle] = await self._schedule(
            job, (payload,), None, given | {"idempotency_key": call.id if by_token else key}
        )
        repeated = by_token and given.get("unique_key") is None
        if created := handle.created or repeated or await is_recorded(node.store, call):
            detail = {"reference": given.get("reference")}
            await record_action(node.store, call, "schedule", "jobs", name, detail, handle.id)
        return Stored(handle.id, created)

    async def publish(
        self,
        event: str | TypedEvent[Any],
        key: Key,
        payload: object = None,
        *,
        actor: str | None = None,
        token: Key | None = None,
        idempotency_key: Key | None = None,
        reference: Key | None = None,
        ttl: Duration = EVENT_TTL,
    ) -> Stored:
        """As `Bikesched.publish`. Calls with the same `token`, event and payload store one, and return the same."""
        node = self._node()
        keys = trimmed(idempotency_key), trimmed(reference)
        new = node.context.builder.event(trimmed(event) or event, trimmed(key) or key, payload, *keys, ttl)
        call = Call.of(actor, node.context.node_name, token, "publish", new.name, new.key, payload, *keys)
        return await self._store_once(call, token, new, lambda new: self._publish(new, None))

    async def send(
        self,
        mailbox: str | Mailbox[Any],
        key: Key,
        message: object = None,
        *,
        actor: str | None = None,
        token: Key | None = None,
        idempotency_key: Key | None = None,
        ttl: Duration | None = None,
        start: Start[Any] | None = None,
    ) -> Stored:
        """As `Bikesched.send`, but it always returns the message. Calls with the same `token` and message send one."""
        node, mailbox, key = self._node(), trimmed(mailbox) or mailbox, trimmed(key) or key
        new = new_message(node.context.builder, mailbox, key, message, trimmed(idempotency_key), ttl, start)
        what = new.mailbox, new.key, message, new.idempotency_key
        call = Call.of(actor, node.context.node_name, token, "send", *what)

        async def store(new: NewMessage) -> Stored:
            stored, _ = await self._send(new, None)
            return stored

        return await self._store_once(call, token, new, store)

    async def discard(
        self,
        mailbox: str | Mailbox[Any],
        key: Key,
        *,
        id: UUID | str | None = None,
        all: bool = False,
        actor: str | None = None,
    ) -> int:
        """Discard a mailbox and key's messages that are unread or in doubt: one by `id`, or `all`. Returns how many."""
        if flag(all, "all") == (id is not None):
            raise InvalidArgument("give either a message's id or all=True")
        call, message_id = Call.of(actor, self._node().context.node_name), None if id is None else job_id_of(id, "id")
        return await self._store.discard_messages(call, *mailbox_and_key(mailbox, key), message_id)

    async def redeliver(
        self, mailbox: str | Mailbox[Any], key: Key, *, id: UUID | str, actor: str | None = None
    ) -> bool:
        """Put a message that is in doubt back at the front of its mailbox. Returns False if it is not in doubt.

        The job that took it can then no longer be retried.
        """
        call = Call.of(actor, self._node().context.node_name)
        return await self._store.redeliver(call, *mailbox_and_key(mailbox, key), job_id_of(id, "id"))

    async def _store_once(
        self, call: Call, token: object, new: New, store: Callable[[New], Awaitable[Stored]]
    ) -> Stored:
        """Store and audit an event or a message. Without an idempotency key of its own, it gets one from the token."""
        if by_token := new.idempotency_key is None and token is not None:
            new = new._replace(idempotency_key=str(call.id))
        stored, node = await store(new), self._node()
        if created := stored.created or by_token or await is_recorded(node.store, call):
            what: tuple[str, AuditKind, str]
            what = ("publish", "event", new.name) if isinstance(new, NewEvent) else ("send", "mailbox", new.mailbox)
            await record_action(node.store, call, *what, {"key": new.key, "id": stored.id})
        return Stored(stored.id, created)
