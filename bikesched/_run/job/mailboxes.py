"""The methods of `Job` that deal with messages, and with living for ever."""

from __future__ import annotations

from typing import Any, NoReturn, TypeVar, overload
from uuid import UUID

from pydantic import JsonValue

from bikesched._base.arguments import Duration, Key, key_of
from bikesched._model.mailboxes import Mailbox, Start, mailbox_of
from bikesched._run.arguments import When, checked
from bikesched._run.job.basics import JobBasics
from bikesched._run.restart import restart
from bikesched._run.waits.events import take_event
from bikesched._run.waits.messages import send_once

M = TypeVar("M")


class JobMailboxes(JobBasics):
    __slots__ = ()

    @property
    def restarts(self) -> int:
        """How often the job has called `restart`."""
        return self._run.claim["restarts"] or 0

    @overload
    async def receive(
        self, name: str, mailbox: Mailbox[M], key: Key, *, timeout: When | None = None, catch_up: bool = False
    ) -> M: ...
    @overload
    async def receive(
        self, name: str, mailbox: str, key: Key, *, timeout: When | None = None, catch_up: bool = False
    ) -> JsonValue: ...
    async def receive(
        self, name: str, mailbox: object, key: Key, *, timeout: When | None = None, catch_up: bool = False
    ) -> Any:
        """Take the first message of that mailbox and key. If there is none, release the job until one comes.

        If this is cancelled before it returns, the message goes back to the front.

        Args:
            timeout: Raise `WaitTimeout` if none is sent within this long of first getting here, or by this moment.
                With 0 it looks without waiting.
        """
        with checked(name):
            name = self._name(name, catch_up, mailbox=getattr(mailbox, "name", mailbox), key=key)
            choices = {"": (mailbox_of(mailbox), key_of(key, "key"))}
        return (await take_event(self._run, name, "receive", choices, timeout, None))[1]

    @overload
    async def send(
        self, name: str, mailbox: Mailbox[M], key: Key, message: M, *,
        start: Start[Any] | None = None, ttl: Duration | None = None, catch_up: bool = False,
    ) -> UUID: ...  # fmt: skip
    @overload
    async def send(
        self, name: str, mailbox: str, key: Key, message: object = None, *,
        start: Start[Any] | None = None, ttl: Duration | None = None, catch_up: bool = False,
    ) -> UUID: ...  # fmt: skip
    async def send(
        self, name: str, mailbox: object, key: Key, message: object = None, *,
        start: Start[Any] | None = None, ttl: Duration | None = None, catch_up: bool = False,
    ) -> UUID:  # fmt: skip
        """Send a message once, however often the handler replays. Returns its id. See `Bikesched.send`."""
        with checked(name):
            name = self._name(name, catch_up, mailbox=getattr(mailbox, "name", mailbox), key=key, message=message)
        return await send_once(self._run, name, mailbox, key, message, ttl, start)

    async def restart(self, payload: object = None) -> NoReturn:
        """Start the handler again with this payload, no steps, fresh attempts and new step keys.

        The job keeps its id, its mailboxes and its group's permit. What its steps did can no longer be undone.

        Raises:
            UsageError: A step is running, an attached child has not ended, or this is a failure handler.
        """
        await restart(self._run, payload)
