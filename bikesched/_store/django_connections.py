"""From Django's connections to the psycopg connection under them. Imported on first use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import atomic
from django.utils.connection import ConnectionProxy

from bikesched._base.errors import InvalidArgument

if TYPE_CHECKING:
    from bikesched._store.psycopg_adapter import BlockingAdapter


def adapter_of(given: Any) -> BlockingAdapter | None:
    """None if this is not a connection of Django's."""
    if not isinstance(given, BaseDatabaseWrapper | ConnectionProxy):
        return None
    check_driver(given, "connection")
    return _adapter(given)


def check_driver(connection: Any, argument: str) -> None:
    if connection.vendor != "postgresql":
        raise InvalidArgument(
            f"{argument} must be on PostgreSQL, but Django's database {connection.alias!r} is {connection.display_name}"
        )
    if connection.Database.__name__ != "psycopg":
        raise InvalidArgument(
            f"{argument} must be on psycopg 3, but Django's database {connection.alias!r} uses "
            f'{connection.Database.__name__}: pip install "psycopg[binary]"'
        )


@contextmanager
def transaction(alias: str) -> Iterator[tuple[object, BlockingAdapter]]:
    """An `atomic()` block, for a thread that ends with it."""
    if not settings.configured or alias not in connections:
        raise InvalidArgument(f"using must be an alias in Django's DATABASES, and {alias!r} is none")
    check_driver(connection := connections[alias], "using")
    try:
        connection.set_autocommit(True)  # with AUTOCOMMIT off in the settings, atomic() would not commit
        with atomic(alias):
            yield connection, _adapter(connection)
    finally:
        connections.close_all()


def _adapter(connection: Any) -> BlockingAdapter:
    from bikesched._store.psycopg_adapter import BlockingAdapter

    connection.validate_thread_sharing()
    connection.close_if_health_check_failed()
    connection.ensure_connection()
    if connection.connection.closed:
        connection.cursor()  # raises Django's own error, which makes Django replace the connection
    return BlockingAdapter(connection.connection, partial(_as_a_query, connection))


def _as_a_query(connection: Any) -> AbstractContextManager[object]:
    connection.validate_no_broken_transaction()
    translating: AbstractContextManager[object] = connection.wrap_database_errors
    return translating
