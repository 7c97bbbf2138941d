"""The listener's connection, lent to a busy pool for one brief operation at a time."""

from __future__ import annotations

import asyncio

from bikesched._store.session import Connection


class Spare:
    """PostgreSQL delivers notifications only between transactions, so whatever runs here delays them.

    Attributes:
        connection: None while the listener has none that can do the pool's work.
        in_use: The listener takes this too, since a connection runs one statement at a time.
    """

    def __init__(self) -> None:
        self.connection: Connection | None = None
        self.in_use = asyncio.Lock()

    async def take(self) -> Connection | None:
        """The connection, or None unless it is free now."""
        if (connection := self.connection) is None or self.in_use.locked() or connection.is_closed():
            return None
        await self.in_use.acquire()
        return connection

    def release(self, connection: Connection) -> None:
        if not connection.is_closed() and connection.is_in_transaction():
            connection.terminate()
        self.in_use.release()
