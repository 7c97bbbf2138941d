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
        in_doubt: How many of its messages were taken by a job that crashed, and then ended without going on.
    """

    name: str
    key: str
    unread: int
    oldest_sent_at: datetime | None
    holder: UUID | None
    in_doubt: int


@dataclass(frozen=True, slots=True)
class MessageInfo:
    """A message that is unread or in doubt.

    Attributes:
        expires_at: The end of its `ttl`, if it was given one.
        starts: The name of the job that it can start.
        payload: The first 4,000 characters of its JSON, with secrets masked. None with `values=False`.
        taken_by: If it is in doubt, the job whose handler may or may not have seen it.
    """

    id: UUID
    sent_at: datetime
    expires_at: datetime | None
    starts: str | None
    payload: ValueText | None
    taken_by: UUID | None
