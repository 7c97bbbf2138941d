"""What `bikesched.admin` says of mailboxes."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from bikesched._model.admin import ValueText


@dataclass(frozen=True, slots=True)
class MailboxInfo:
    """One key of a mailbox.

    Attributes:
        oldest_sent_at: Of its first unread message. None if it has none.
        holder: The live job that holds it, if any does.
    """

    name: str
    key: str
    unread: int
    oldest_sent_at: datetime | None
    holder: UUID | None


@dataclass(frozen=True, slots=True)
class MessageInfo:
    """An unread message.

    Attributes:
        expires_at: The end of its `ttl`, if it was given one.
        starts: The name of the job that it can start.
        payload: The first 4,000 characters of its JSON, with secrets masked. None with `values=False`.
    """

    id: UUID
    sent_at: datetime
    expires_at: datetime | None
    starts: str | None
    payload: ValueText | None
