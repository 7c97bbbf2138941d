"""The methods of `Job` that deal with time and events."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar, overload
from uuid import UUID

from pydantic import JsonValue

from bikesched._base.arguments import Key, key_of
from bikesched._model.mailboxes import Mailbox
from bikesched._model.typed import TypedEvent, event_of
from bikesched._run.arguments import When, checked, duration_or_until
from bikesched._run.job.basics import JobBasics
from bikesched._run.step import RESERVED, step_name
from bikesched._run.waits.events import event_choices, publish_once, take_event
from bikesched._run.waits.patches import is_patched
from bikesched._run.waits.record import deadline, record_once, wait

T = TypeVar("T")


class JobWaits(JobBasics):
    __slots__ = ()

    async def sleep(
        self, name: str, duration: When | None = None, *, until: datetime | None = None, catch_up: bool = False
    ) -> None:
        """Release the job for a duration, counted from when this was first reached, or until a moment.

        A negative duration, like a moment in the past, is over at once.
        """
        with checked(name):
            name, limit = self._name(name, catch_up), deadline(duration_or_until(duration, until), "the duration")
        await wait(self._run, name, "sleep", **limit)

    async def patched(self, name: str) -> bool:
        """Guards a change of the handler: False where this job has been already, and True from then on.

        In a loop one name serves all rounds. The rounds in which it was False stay False on every replay.
        """
        with checked(name):
            name = f"{self._prefix or RESERVED}patch:{step_name(name)}"
        return await is_patched(self._run, name)

    async def now(self, name: str, *, catch_up: bool = False) -> datetime:
        """The database's time when this was first reached."""
        with checked(name):
            name = self._name(name, catch_up)
        return datetime.fromtimestamp(float(await record_once(self._run, name, "now")), UTC)

    @overload
    async def wait_for_event(
        self,
        name: str,
        event: TypedEvent[T],
        key: Key,
        *,
        timeout: When | None = None,
        since: datetime | None = None,
        catch_up: bool = False,
    ) -> T: ...
    @overload
    async def wait_for_event(
        self,
        name: str,
        event: str,
        key: Key,
        *,
        timeout: When | None = None,
        since: datetime | None = None,
        catch_up: bool = False,
    ) -> JsonValue: ...
    async def wait_for_event(
        self,
        name: str,
        event: object,
        key: Key,
        *,
        timeout: When | None = None,
        since: datetime | None = None,
        catch_up: bool = False,
    ) -> Any:
        """Release the job until an event of that name and key comes, and return its payload.

        Args:
            timeout: Raise `WaitTimeout` if none is published within this long of first getting here, or by this moment.
            since: See the events published from then on, whether or not other jobs have taken them.
        """
        with checked(name):
            name, choices = (
                self._name(name, catch_up, event=event, key=key),
                {"": (event_of(event), key_of(key, "key"))},
            )
        return (await take_event(self._run, name, "event", choices, timeout, since))[1]

    async def wait_for_any(
        self,
        name: str,
        events: Mapping[str, tuple[TypedEvent[Any] | Mailbox[Any] | str, Key]],
        *,
        timeout: When | None = None,
        since: datetime | None = None,
        catch_up: bool = False,
    ) -> tuple[str, object]:
        """Wait for the first of several events or messages, given as `{label: (event or mailbox, key)}`.

        Returns its label and payload. The other mailboxes keep their messages.
        """
        with checked(name):
            name, choices = self._name(name, catch_up, events=events), event_choices(events)
        return await take_event(self._run, name, "any_event", choices, timeout, since)

    @overload
    async def publish(
        self, name: str, event: TypedEvent[None] | str, key: Key, payload: None = None, *, catch_up: bool = False
    ) -> UUID: ...
    @overload
    async def publish(
        self, name: str, event: TypedEvent[T], key: Key, payload: T, *, catch_up: bool = False
    ) -> UUID: ...
    @overload
    async def publish(self, name: str, event: str, key: Key, payload: object, *, catch_up: bool = False) -> UUID: ...
    async def publish(
        self, name: str, event: object, key: Key, payload: object = None, *, catch_up: bool = False
    ) -> UUID:
        """Publish an event once, however often the handler replays. Returns its id."""
        with checked(name):
            name = self._name(name, catch_up, event=event, key=key, payload=payload)
        return await publish_once(self._run, name, event, key, payload)
