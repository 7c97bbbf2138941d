"""What bikesched needs of a caller's connection that is not asyncpg's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any

import asyncpg

Row = dict[str, Any]


class Adapter(ABC):
    """Its methods have asyncpg's names, so that a `Session` and every function of the store work on it unchanged.

    Attributes:
        blocks: Its statements block. The whole call then runs in the caller's thread, with no event loop. So code
            that takes `connection=` may await only statements, and must reach the node with `call_soon_threadsafe`.
    """

    blocks = False

    @abstractmethod
    async def fetch(self, sql: str, *arguments: object) -> list[Row]: ...

    @abstractmethod
    def transaction(self) -> AbstractAsyncContextManager[None]:
        """Makes the block's statements one transaction, on a connection that is in none yet."""

    @abstractmethod
    def get_settings(self) -> object:
        """A value that is equal for connections which lead to the same database."""

    @abstractmethod
    def is_in_transaction(self) -> bool: ...

    @abstractmethod
    def is_busy(self) -> bool:
        """Whether it awaits a reply."""

    @abstractmethod
    def terminate(self) -> None:
        """Cut the connection at once. Any thread may call this."""


def as_asyncpg_error(error: Exception) -> Exception:
    """What asyncpg would have raised for the same answer of the server. Any other error is returned as it is."""
    for candidate in (error, error.__cause__):  # Django wraps psycopg's errors
        if (report := getattr(candidate, "diag", None)) is not None and report.sqlstate:
            return asyncpg.PostgresError.new({"C": report.sqlstate, "M": report.message_primary})
    return error
