"""Looking after the ORM's connections in a worker, where no request begins or ends."""

from __future__ import annotations

import os
import selectors
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet, ref

from asgiref.sync import sync_to_async
from django.db import Error, connections

from bikesched import Job, UsageError
from bikesched._run.context import run_summary
from bikesched._store.transaction_thread import THREAD_NAME as TRANSACTION_THREAD

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # these two need no descriptor of their own


class _ThreadConnections(list[Any]):
    """The connections that a worker thread has opened. When the thread ends, Django alone would leave them open."""

    def __init__(self) -> None:
        self.inside_function = False
        self._pid = os.getpid()

    def __del__(self) -> None:
        if self._pid == os.getpid():  # a forked child must not close its parent's
            for connection in self:
                _close(connection)


class _Local(threading.local):
    def __init__(self) -> None:
        self.opened = _ThreadConnections()


_local = _Local()
_opened_by_jobs: WeakSet[Any] = WeakSet()
# The async ORM runs on a thread of asgiref's, which all async handlers share.
_opened_by_async_code: set[ref[Any]] = set()


@contextmanager
def as_around_a_request() -> Iterator[None]:
    """Close or keep the thread's connections as Django does, and first replace those that the server has closed."""
    opened = _local.opened
    _close_unfit(opened)
    opened.inside_function = True
    try:
        yield
        refuse_open_transactions()
    finally:
        opened.inside_function = False
        _roll_back_open_transactions()
        for connection in opened:
            connection.queries_log.clear()
            connection.close_if_unusable_or_obsolete()


def refuse_open_transactions() -> None:
    """A function that returns with its work uncommitted must not count as a success."""
    if aliases := _roll_back_open_transactions():
        raise UsageError(f"the function left a transaction open on the database {aliases[0]!r}, so it was rolled back")


async def check_async_orm(job: Job[Any], call_next: Callable[[], Awaitable[object]]) -> object:
    if _opened_by_async_code and any(
        (connection := weak()) and _may_be_dropped(connection) for weak in _opened_by_async_code.copy()
    ):
        await sync_to_async(_close_dropped)()
    return await call_next()


def track(connection: Any, **_: object) -> None:
    """Receives `connection_created`."""
    opened = _local.opened
    if not opened.inside_function and run_summary() is None:
        return
    _opened_by_jobs.add(connection)
    if opened.inside_function:
        if connection not in opened:
            opened.append(connection)
    elif threading.current_thread().name != TRANSACTION_THREAD:
        _opened_by_async_code.add(ref(connection, _opened_by_async_code.discard))
    if getattr(connection, "pool", None) and _is_dropped(connection):  # it died while it was idle in the pool
        connection.close()
        connection.connect()


def close_all() -> None:
    """Close every connection that jobs have opened. No job may be running."""
    for connection in list(_opened_by_jobs):
        _close(connection)


def _roll_back_open_transactions() -> list[str]:
    """Returns their aliases. Left open, they would take in the writes of later functions, and never commit them."""
    left_open = [connection for connection in _local.opened if _is_in_transaction(connection)]
    for connection in left_open:
        connection.in_atomic_block = False  # or Django would keep the closed connection until the block ends
        _close(connection)
    return [connection.alias for connection in left_open]


def _is_in_transaction(connection: Any) -> bool:
    """With AUTOCOMMIT off in the settings, any query begins one, and it is the project's to end."""
    if connection.in_atomic_block:
        return True
    status = getattr(getattr(connection.connection, "info", None), "transaction_status", None)
    return status is not None and status.name in ("INTRANS", "INERROR") and connection.settings_dict["AUTOCOMMIT"]


def _close_unfit(opened: list[Any]) -> None:
    for connection in opened:
        connection.close_if_unusable_or_obsolete()
        if _is_dropped(connection):
            connection.close()


def _close_dropped() -> None:
    """On asgiref's thread. Connections of threads that a handler has started itself are forgotten."""
    own = connections.all(initialized_only=True)
    _opened_by_async_code.intersection_update(map(ref, own))
    for connection in own:
        if _is_dropped(connection):
            connection.close()


def _is_dropped(connection: Any) -> bool:
    """On the connection's own thread. It costs no round trip, and unlike a poll it keeps the GIL."""
    if (pgconn := getattr(connection.connection, "pgconn", None)) is None:
        return False
    try:
        pgconn.consume_input()  # the server's last message
        pgconn.consume_input()  # the end of the stream
    except connection.Database.Error:
        return True
    return False


def _may_be_dropped(connection: Any) -> bool:
    """From any thread. PostgreSQL sends nothing to an idle connection until it closes it."""
    if (pgconn := getattr(connection.connection, "pgconn", None)) is None:
        return False
    try:
        with _Selector() as selector:
            selector.register(pgconn.socket, selectors.EVENT_READ)
            return bool(selector.select(0))
    except connection.Database.Error:
        return True


def _close(connection: Any) -> None:
    """Any thread may call this."""
    connection.inc_thread_sharing()
    try:
        with suppress(Error):
            connection.close()
    finally:
        connection.dec_thread_sharing()
