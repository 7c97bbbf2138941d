"""Mailboxes, and messages that are checked, serialized and ready to store."""

from __future__ import annotations

from hashlib import sha256
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, overload

from pydantic_core import to_json

from bikesched._base.arguments import key_of, name_of, optional_key, optional_seconds, wrong_type
from bikesched._base.errors import InvalidArgument, MailboxFull
from bikesched._model.ids import new_id
from bikesched._model.new_jobs import JobBuilder
from bikesched._model.typed import ChildOptions, TypedJob, WithOptions

if TYPE_CHECKING:
    from typing_extensions import TypeForm

M = TypeVar("M")
R = TypeVar("R")

MAX_UNREAD = 100_000  # messages of one mailbox and key

Start = WithOptions[Any, R] | TypedJob[None, R]


class Mailbox(Generic[M]):
    """A mailbox's name and the type of its messages, which may be a union. Each key has its own queue of them."""

    @overload
    def __init__(self: Mailbox[Any], name: str) -> None: ...
    @overload
    def __init__(self, name: str, message: TypeForm[M]) -> None: ...
    def __init__(self, name: str, message: object = Any) -> None:
        self.name = name_of(name, "name")
        self.message_type = message

    def __repr__(self) -> str:
        return f"Mailbox({self.name!r})"


class NewMessage(NamedTuple):
    """In the order of `bikesched_insert_messages`. The last three are the job that it starts, if there is no holder."""

    id: str
    mailbox: str
    key: str
    payload: str
    idempotency_key: str | None
    ttl: float | None
    start_id: str | None = None
    start: str | None = None  # its name and options, as JSON
    start_payload: str | None = None

    @property
    def weight(self) -> int:
        return len(self.payload) + len(self.start_payload or "")

    def refusal(self) -> MailboxFull:
        return MailboxFull(
            f"mailbox {self.mailbox!r} is full for key {self.key!r}: it has {MAX_UNREAD:,} unread messages"
        )


def mailbox_of(mailbox: object) -> Mailbox[Any]:
    if isinstance(mailbox, Mailbox):
        return mailbox
    if not isinstance(mailbox, str):
        raise wrong_type("mailbox", "a Mailbox or a mailbox's name", mailbox)
    return Mailbox(name_of(mailbox, "mailbox"))


def address_of(mailbox: str, key: str) -> str:
    """What `bikesched_address` gives, as notifications spell it."""
    return sha256(f"{mailbox}\n\t{key}".encode()).hexdigest()[:32]


def new_message(
    builder: JobBuilder,
    mailbox: object,
    key: object,
    message: object,
    idempotency_key: object = None,
    ttl: object = None,
    start: object = None,
) -> NewMessage:
    typed = mailbox_of(mailbox)
    return NewMessage(
        new_id(),
        typed.name,
        key_of(key, "key"),
        builder.dumper(typed.message_type)(message, f"the message for mailbox {typed.name!r}"),
        optional_key(idempotency_key, "idempotency_key"),
        optional_seconds(ttl, "ttl", positive=True),
        *(() if start is None else _job_to_start(builder, start)),
    )


def started_job(start: object) -> TypedJob[Any, Any]:
    if isinstance(start, WithOptions):
        return start.job
    if not isinstance(start, TypedJob):
        raise wrong_type("start", "JOB.with_options(payload), or a TypedJob that takes no payload", start)
    return start


def _job_to_start(builder: JobBuilder, start: object) -> tuple[str, str, str]:
    job = started_job(start)
    payload, options = (start.payload, start.options) if isinstance(start, WithOptions) else (None, {})
    if keyed := sorted(options.keys() & {"idempotency_key", "unique_key", "debounce"}):
        raise InvalidArgument(f"start takes no {keyed[0]}: the mailbox and key already allow only one live job")
    jobs = builder.jobs(job, (payload,), options, ChildOptions)
    given = {name: value for name, value in jobs.options[0]._asdict().items() if value is not None}
    return jobs.ids[0], to_json(given).decode(), jobs.payloads[0]
