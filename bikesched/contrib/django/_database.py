"""bikesched's own connections go where an entry of `DATABASES` says."""

from __future__ import annotations

from os import PathLike
from typing import Any

from django.core import mail
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils.asyncio import async_unsafe

from bikesched import InvalidArgument, UsageError
from bikesched._app.frameworks import FrameworkDsn
from bikesched._store.django_connections import check_driver
from bikesched._store.dsn import Dsn, parse_dsn
from bikesched.contrib.django._transactions import connections_around_calling_loop


class DjangoDatabase(FrameworkDsn):
    """It reads the settings at each connection, since Django's test runner changes them."""

    def __init__(self, alias: str) -> None:
        if alias not in connections:
            raise ImproperlyConfigured(f"BIKESCHED['database'] must be an alias in DATABASES, and {alias!r} is none")
        self.alias = alias
        self._configured_name = connections.settings[alias]["NAME"]
        own = _destination(alias)
        self._aliases = [alias, *(other for other in connections if other != alias and _destination(other) == own)]
        try:
            check_driver(connections[alias], "bikesched")
            super().__init__(self._current()._keywords, defaults=True)
        except InvalidArgument as error:
            raise ImproperlyConfigured(str(error)) from None

    def hosts(self) -> list[dict[str, str]]:
        self._keywords = self._current()._keywords
        return super().hosts()

    @property
    def is_for_tests(self) -> bool:
        """Django's test runner gives `mail` an outbox, and the database another name."""
        return hasattr(mail, "outbox") and connections.settings[self.alias]["NAME"] != self._configured_name

    def test_database(self) -> str:
        if not self.is_for_tests or connections[self.alias].in_atomic_block:
            raise UsageError(
                "the harness needs Django's test database, and a test that commits: mark the test with "
                "@pytest.mark.django_db(transaction=True), or make it a TransactionTestCase"
            )
        return self.url()

    @async_unsafe("A blocking call of bikesched cannot join atomic() from async code. Wrap it in sync_to_async")
    def open_transaction(self) -> object:
        """The calling thread's connection, if what is written on it is not committed at once.

        Raises `UsageError` if the call is inside a transaction that it cannot join.
        """
        if (connection := self._own_transaction()) is not None:
            return connection
        for connection in map(connections_around_calling_loop().get, self._aliases):
            if connection is not None and self._is_in_transaction(connection):
                raise UsageError(
                    f"this call comes from an event loop that runs inside a transaction on {connection.alias!r}, "
                    "and a rollback would not undo it. Use async_to_sync in place of asyncio.run, or call enqueue()"
                )
        return None

    def for_writing(self) -> object:
        """The calling thread's connection, for tasks."""
        return self.open_transaction() or connections[self.alias]

    def for_reading(self) -> object:
        return self._own_transaction() or connections[self.alias]

    def _own_transaction(self) -> object:
        return next(filter(self._is_in_transaction, map(connections.__getitem__, self._aliases)), None)

    def _is_in_transaction(self, connection: Any) -> bool:
        return connection.in_atomic_block or (connection.alias == self.alias and not _autocommits(connection))

    def _current(self) -> Dsn:
        from psycopg.conninfo import make_conninfo

        connection = connections.create_connection(self.alias)
        parameters = connection.get_connection_params() | {"prepare_threshold": None, "application_name": None}
        # The other parameters are psycopg's own, such as its adapters.
        keywords = {key: str(value) for key, value in parameters.items() if isinstance(value, str | int | PathLike)}
        if role := connection.settings_dict["OPTIONS"].get("assume_role"):
            escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
            keywords["options"] = f"{keywords.get('options', '')} -c role={escaped}"
        return parse_dsn(make_conninfo("", **keywords), f"DATABASES[{self.alias!r}]")


def _destination(alias: str) -> list[object]:
    """Aliases that agree in these reach the same tables, so a transaction on any of them can hold a job."""
    return [connections.settings[alias].get(key) for key in ("ENGINE", "HOST", "PORT", "NAME", "USER", "OPTIONS")]


def _autocommits(connection: Any) -> bool:
    return bool(connection.autocommit if connection.connection else connection.settings_dict["AUTOCOMMIT"])
