"""Finding the transaction that is open around an event loop, as with `asyncio.run` inside `atomic()`.

Django hides a thread's connections from the loop that runs on it, and `sync_to_async` takes that loop's calls to
another thread. A job that is stored from there would survive the rollback.
"""

from __future__ import annotations

import threading
from asyncio import AbstractEventLoop
from typing import Any
from weakref import WeakKeyDictionary

from asgiref.sync import SyncToAsync, async_to_sync
from django.db import connections


class _Local(threading.local):
    def __init__(self) -> None:
        self.connections: dict[str, Any] = {}


_local = _Local()
_around: WeakKeyDictionary[AbstractEventLoop, dict[str, Any]] = WeakKeyDictionary()


def remember_connections(**_: object) -> None:
    """Receives `connection_created`."""
    _local.connections.update((each.alias, each) for each in connections.all(initialized_only=True))


def connections_around_calling_loop() -> dict[str, Any]:
    """Under `sync_to_async`: the connections of the thread that runs the loop, by their aliases."""
    loop = getattr(SyncToAsync.threadlocal, "main_event_loop", None)
    if loop is None or not loop.is_running():
        return {}
    if loop not in _around:
        _around[loop] = async_to_sync(_connections_of_this_thread)()  # which runs it on that loop
    return _around[loop]


async def _connections_of_this_thread() -> dict[str, Any]:
    return _local.connections
