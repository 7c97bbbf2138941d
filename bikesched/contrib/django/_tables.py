"""bikesched's tables in `manage.py migrate`, and in the life of a test's database."""

from __future__ import annotations

from typing import Any

from django.core.management import CommandError
from django.db import connections
from django.db.backends.base.base import NO_DB_ALIAS

from bikesched import DatabaseError
from bikesched._app.internal import schema_version, settings_of
from bikesched._store.frameworks import emptying_script
from bikesched.contrib.django import _orm
from bikesched.contrib.django._instance import bikesched, database


def create_or_upgrade(using: str, verbosity: int, stdout: Any = None, **_: object) -> None:
    """Runs before the project's migrations, so that those can schedule jobs.

    It is not a Django migration, because that would hold its locks in one transaction while nodes are working.
    """
    if using != database.alias:
        return
    try:
        bikesched.sync.migrate()
    except DatabaseError as error:
        raise CommandError(f"bikesched: {error}") from None
    if verbosity >= 1 and stdout is not None:
        stdout.write(f"bikesched's tables are at version {schema_version()}.\n")


def empty_after_test(using: str, **arguments: object) -> None:
    """Django flushes its own tables after a test that commits, and then sends `post_migrate` with no plan."""
    if using == database.alias and database.is_for_tests and "plan" not in arguments:
        with connections[using].cursor() as cursor:
            cursor.execute("SELECT current_schema()")
            [default_schema] = cursor.fetchone()
            cursor.execute(emptying_script(settings_of(bikesched).schema or default_schema))


def disconnect_before_drop(connection: Any, **_: object) -> None:
    """Django opens this connection to create, copy or drop a test's database, which must then have no others."""
    if connection.alias == NO_DB_ALIAS:
        bikesched.sync.stop()
        _orm.close_all()
