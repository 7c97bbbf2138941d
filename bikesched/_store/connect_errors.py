"""Why a connection could not be made, and whether another try may help."""

from __future__ import annotations

import asyncio
import errno
import os
import re
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import TypeVar

import asyncpg

from bikesched._base.errors import BikeschedError, DatabaseError, DatabaseUnavailable
from bikesched._store.dsn_syntax import without_passwords

T = TypeVar("T")

# SQLSTATE classes: connection trouble, lack of resources, and a server that is starting or stopping.
_PASSING_STATES = ("08", "53", "57")
# PgBouncer reports every refusal as 08P01, so only its words tell the lasting ones apart.
_POOLER_REFUSAL = re.compile("authentication failed|no such (database|user)|unsupported startup|SSL required")


async def explain_connect(connect: Callable[[], Awaitable[T]], where: str, *, timeout: float | None = None) -> T:
    """Await `connect()`. Raise `DatabaseUnavailable` if a retry may help, and `DatabaseError` if not."""
    try:
        async with asyncio.timeout(timeout):
            return await connect()
    except BikeschedError:
        raise
    except Exception as error:
        kind = DatabaseUnavailable if _may_pass(error) else DatabaseError
        failure = kind(f"cannot connect to {where}: {without_passwords(_cause(error))}")
    # Raised out here so that it has no context: the driver's frames hold the password.
    raise failure


def _may_pass(error: Exception) -> bool:
    if isinstance(error, asyncpg.PostgresError):
        return str(error.sqlstate).startswith(_PASSING_STATES) and not _POOLER_REFUSAL.search(str(error))
    if isinstance(error, ssl.SSLError):
        return isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError)
    if isinstance(error, OSError):
        return not isinstance(error, PermissionError) and "rejected SSL upgrade" not in str(error)
    return isinstance(error, asyncpg.TargetServerAttributeNotMatched)


def _cause(error: Exception) -> str:
    match error:
        case TimeoutError():
            return "timed out waiting for an answer"
        case socket.gaierror():
            return f"the host name could not be resolved ({error.strerror})"
        case ssl.SSLCertVerificationError():
            return (
                f"the server's certificate is not trusted ({error.verify_message}). Name its issuer with sslrootcert=; "
                "sslmode=verify-ca, sslmode=verify-full and channel_binding=require all check it"
            )
        case OSError(errno=errno.ECONNREFUSED | errno.ENOENT as code):
            return f"{os.strerror(code).lower()}. Is the server running there?"
        case asyncpg.PostgresError() | asyncpg.InterfaceError():
            return str(error)
        case AttributeError(name="encode", obj=None):  # how asyncpg fails when it has no password to send
            return "the server asks for a password, and none was given"
        case ValueError():  # a URL parser quotes the piece it choked on, which may be part of a password
            return f"{type(error).__name__}: " + re.sub(r"""['"].*['"]""", "'***'", str(error))
    return f"{type(error).__name__}: {error}"
