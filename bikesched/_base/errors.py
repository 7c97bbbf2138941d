"""Everything that bikesched raises.

BikeschedError
├── InvalidArgument (ValueError)        a wrong argument; nothing was stored
│   ├── WrongType (TypeError)
│   ├── CursorExpired                   a stream's reader must start again
│   └── SerializationError              a value that cannot be stored or read back
│       └── MissingKey                  it is encrypted with a key that this process lacks
├── UsageError (RuntimeError)           a call at the wrong time or place
├── MissingExtra (ImportError)
├── DatabaseError                       the database refused
│   ├── DatabaseUnavailable (ConnectionError)
│   └── SchemaError
├── JobNotFound, JobFailed, JobCancelled
├── StreamFull                          the item was not added
├── ProcessDied                         a worker process ended in mid-call, which fails that attempt
├── RetryAfter                          raised by a step or a handler; it is defined beside `Limit`
├── RetryRefused                        nothing was changed
└── PermanentError, StepFailed, WaitTimeout     uncaught, these fail a job with no further attempt

Suspended (BaseException)               a signal, not an error
"""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from uuid import UUID

from bikesched._base.odd_exceptions import attribute, plain, type_name
from bikesched._base.tracebacks import format_exception

MAX_MESSAGE = 4_000
MAX_TRACEBACK = 32_000


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """An exception as it is stored: text only, and of bounded length."""

    type: str
    message: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> ErrorInfo:
        """Describe any exception, however large or broken its text."""
        name = storable(type_name(error), MAX_MESSAGE)
        try:
            message = plain(str(error))
        except BaseException:
            message = "<the exception's __str__ failed>"
        try:
            parts = format_exception(error)
        except BaseException:  # formatting reads the notes, causes and members, through the exception's own code
            frames = traceback.format_tb(attribute(error, "__traceback__"))
            parts = ["Traceback (most recent call last):\n", *frames, f"{name}: {message}\n"]
        trace = "".join(storable(plain(part), MAX_MESSAGE) for part in parts)
        return cls(name, storable(message, MAX_MESSAGE), storable(trace, MAX_TRACEBACK))

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


def storable(text: str, limit: int) -> str:
    """Cut the middle out of a long text, and spell out what PostgreSQL cannot hold."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit} characters truncated] {text[-limit // 2 :]}"
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


class BikeschedError(Exception):
    """The base of every error that is bikesched's own."""


class InvalidArgument(BikeschedError, ValueError):
    """An argument was refused. The message names it, and nothing was stored."""


class WrongType(InvalidArgument, TypeError):
    """An argument was refused because of its type."""


class CursorExpired(InvalidArgument):
    """What came after a reader's cursor has been deleted. The reader must drop its items and read from the start."""


class SerializationError(InvalidArgument):
    """A value would not arrive as sent, or a stored one does not fit its type."""


class MissingKey(SerializationError):
    """A stored value is encrypted with the key whose id is `key_id`, and this process lacks that key."""

    def __init__(self, key_id: str, what: str = "the value") -> None:
        super().__init__(key_id, what)
        self.key_id = key_id

    def __str__(self) -> str:
        return f"{self.args[1]} is encrypted with the key {self.key_id}, which this process lacks"


class MailboxFull(BikeschedError):
    """A mailbox has as many unread messages for that key as it may. Nothing was sent."""


class UsageError(BikeschedError, RuntimeError):
    """A call was made at the wrong time or in the wrong place."""


class MissingExtra(BikeschedError, ImportError):
    """A feature needs a library that is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(f'{feature} needs the "{extra}" extra: pip install "bikesched[{extra}]"')


class DatabaseError(BikeschedError):
    """The database refused a connection or a statement."""


class DatabaseUnavailable(DatabaseError, ConnectionError):
    """The database could not be reached, or did not answer in time."""


class SchemaError(DatabaseError):
    """The tables are missing, out of date, or from a newer release."""


class JobNotFound(BikeschedError):
    """No such job is stored: it never was, or it has been deleted."""

    def __init__(self, job_id: UUID) -> None:
        super().__init__(job_id)
        self.job_id = job_id

    def __str__(self) -> str:
        return f"job {self.job_id} does not exist"


class JobFailed(BikeschedError):
    """The job whose result was asked for has failed for good."""

    def __init__(self, job_id: UUID, error: ErrorInfo) -> None:
        super().__init__(job_id, error)
        self.job_id = job_id
        self.error = error
        if error.traceback:
            self.add_note(f"The job's own traceback:\n{error.traceback}")

    def __str__(self) -> str:
        return f"job {self.job_id} failed: {self.error}"


class JobCancelled(BikeschedError):
    """The job whose result was asked for was cancelled."""

    def __init__(self, job_id: UUID, reason: str | None = None) -> None:
        super().__init__(job_id, reason)
        self.job_id = job_id
        self.reason = reason

    def __str__(self) -> str:
        return f"job {self.job_id} was cancelled" + (f": {self.reason}" if self.reason else "")


class RetryRefused(BikeschedError):
    """A retry by hand, or the resolving of a step, was refused for this `reason`. Nothing was changed."""

    def __init__(self, job_id: UUID, reason: str) -> None:
        super().__init__(job_id, reason)
        self.job_id = job_id
        self.reason = reason

    def __str__(self) -> str:
        return f"job {self.job_id} was left as it is: {self.reason}"


class StreamFull(BikeschedError):
    """An item was refused, because its attempt has emitted too much, or faster than it can be stored."""


class ProcessDied(BikeschedError):
    """The worker process of a function with `process=True` ended during the call. The message says how."""


class PermanentError(BikeschedError):
    """Raise this in a handler or a step to fail it now, with no retry."""


class StepFailed(BikeschedError):
    """A step has failed for good. Each replay raises this again."""

    def __init__(self, step: str, error: ErrorInfo) -> None:
        super().__init__(step, error)
        self.step = step
        self.error = error
        if error.traceback:
            self.add_note(f"The step's own traceback:\n{error.traceback}")

    def __str__(self) -> str:
        return f"step {self.step!r} failed: {self.error}"


class WaitTimeout(BikeschedError):
    """A wait reached its deadline. Each replay raises this again."""

    def __init__(self, step: str) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return f"wait {self.step!r} timed out"


class Suspended(BaseException):
    """The signal that unwinds a handler whose job has been released. Swallowing it changes nothing."""
