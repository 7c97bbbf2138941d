"""`Bikesched.send`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, Unpack, overload
from uuid import UUID

from bikesched._app.handle import JobHandle
from bikesched._base.arguments import Duration, Key, job_id_of
from bikesched._model.audit import Stored
from bikesched._model.mailboxes import Mailbox, NewMessage, Start, new_message, started_job
from bikesched._model.new_jobs import JobBuilder
from bikesched._model.observations import JobScheduled, MessageSent, Observers
from bikesched._model.typed import refuse_unknown
from bikesched._node.node import Node
from bikesched._store.callers import CallersConnection

M = TypeVar("M")
R = TypeVar("R")


class SendOptions(TypedDict, total=False):
    idempotency_key: Key | None
    ttl: Duration | None
    connection: CallersConnection | None


class Sending:
    """The part of `Client` that sends messages."""

    _node: Callable[[], Node]
    _builder: JobBuilder
    _observers: Observers

    @overload
    async def send(
        self, mailbox: Mailbox[M], key: Key, message: M, *, start: None = None, **options: Unpack[SendOptions]
    ) -> UUID: ...
    @overload
    async def send(
        self, mailbox: Mailbox[M], key: Key, message: M, *, start: Start[R], **options: Unpack[SendOptions]
    ) -> JobHandle[R]: ...
    @overload
    async def send(
        self, mailbox: str, key: Key, message: object = None, *, start: None = None, **options: Unpack[SendOptions]
    ) -> UUID: ...
    @overload
    async def send(
        self, mailbox: str, key: Key, message: object = None, *, start: Start[R], **options: Unpack[SendOptions]
    ) -> JobHandle[R]: ...
    async def send(
        self, mailbox: object, key: Key, message: object = None, *,
        start: object = None, connection: object = None, **options: Any,
    ) -> UUID | JobHandle[Any]:  # fmt: skip
        """Store a message for one `job.receive` of that mailbox and key, now or later. Returns its id.

        Args:
            start: `JOB.with_options(payload)`. Schedule that job in the same commit, unless a live one holds the
                mailbox and key. This then returns the holder's handle.
            idempotency_key: Send nothing if a message of this mailbox, key and idempotency key is unread, or was
                taken less than `retention` ago.
            ttl: No job takes it after this long. The default is 90 days, or for as long as a job holds the mailbox.
            connection: Make this part of that connection's transaction.

        Raises:
            MailboxFull: The mailbox has 100,000 unread messages for that key.
        """
        refuse_unknown(options, SendOptions)
        new = new_message(
            self._builder, mailbox, key, message, options.get("idempotency_key"), options.get("ttl"), start
        )
        stored, holder = await self._send(new, connection)
        if holder is None:
            return stored.id
        return JobHandle(self._node, holder.id, started_job(start).result_type, holder.created)

    async def _send(self, new: NewMessage, connection: object) -> tuple[Stored, Stored | None]:
        """Returns the message, and the mailbox's holder if the message can start one."""
        own_id = UUID(new.id)
        stored_id, job_id = await self._node().store.send(new, connection) or (own_id, None)
        if stored_id is None:
            raise new.refusal()
        message = Stored(own_id, True) if stored_id == own_id else Stored(job_id_of(stored_id), False)
        holder = None if job_id is None else Stored(job_id_of(job_id), job_id.hex == new.start_id)
        if self._observers:
            if message.created:
                self._observers.tell(MessageSent(own_id, new.mailbox, new.key))
            if holder is not None and holder.created:
                options = json.loads(new.start or "")
                self._observers.tell(JobScheduled(holder.id, options["name"], options.get("queue")))
        return message, holder
