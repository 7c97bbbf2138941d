"""Whether an asyncpg connection awaits a reply. This depends on asyncpg's internals.

There is no public way to ask. Query loggers are called only after the reply, a probe would collide with the user's own
statements, and the connection may be SQLAlchemy's, which we cannot wrap. So this looks at what each task is awaiting.
"""

from __future__ import annotations

import asyncio

from bikesched._base.frames import awaiting_frames
from bikesched._store.adapter import Adapter
from bikesched._store.session import Connection


def is_busy(connection: Connection | Adapter) -> bool:
    if isinstance(connection, Adapter):
        return connection.is_busy()
    for task in asyncio.all_tasks():
        for frame in awaiting_frames(task):
            if frame.f_globals.get("__name__", "").startswith("asyncpg."):
                owner = frame.f_locals.get("self")  # the connection, or its statement, cursor or savepoint
                if owner is connection or getattr(owner, "_connection", None) is connection:
                    return True
    return False
