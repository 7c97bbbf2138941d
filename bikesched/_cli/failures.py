"""How a command ends when it does not succeed: one message, and an exit code that says what kind of error it was."""

import sys
import traceback
from enum import IntEnum

import typer

from bikesched import BikeschedError, DatabaseError, InvalidArgument, JobNotFound, MissingExtra, SchemaError, UsageError
from bikesched._app.internal import DRIVER_ERRORS, without_passwords
from bikesched._cli.output import printable


class ExitCode(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    DATABASE = 3
    NOT_FOUND = 4
    INTERRUPTED = 130


class Failure(Exception):
    def __init__(self, message: str, code: int = ExitCode.FAILED) -> None:
        super().__init__(message)
        self.code = code


_CODES: dict[tuple[type[Exception], ...], ExitCode] = {
    (InvalidArgument, UsageError, MissingExtra): ExitCode.BAD_INPUT,
    (DatabaseError, *DRIVER_ERRORS, ConnectionError): ExitCode.DATABASE,
    (JobNotFound,): ExitCode.NOT_FOUND,
    (BikeschedError,): ExitCode.FAILED,
}


def report(error: Exception) -> int:
    """Say what went wrong on stderr. Only a bug, in the user's code or ours, gets a traceback."""
    message, code = _explain(error)
    # An error may quote a DSN that was passed as the wrong argument. Connection errors are masked already, and masking
    # them again would mistake the text between two addresses for a password.
    if isinstance(error, SchemaError) or not isinstance(error, DatabaseError):
        message = without_passwords(message)
    print(printable(message, lines=True), file=sys.stderr)
    return code


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, typer.Abort):
        return "Nothing was changed.", ExitCode.FAILED
    if isinstance(error, typer.TyperException):
        if (message := error.format_message()).startswith("Usage:"):
            return message, ExitCode.BAD_INPUT
        context = getattr(error, "ctx", None)
        return f"Error: {message}\nSee `{context.command_path if context else 'bikesched'} --help`.", ExitCode.BAD_INPUT
    if isinstance(error, Failure):
        return f"Error: {error}", error.code
    for kinds, code in _CODES.items():
        if isinstance(error, kinds):
            return f"Error: {error}", code
    return "".join(traceback.format_exception(error)).rstrip(), ExitCode.FAILED
