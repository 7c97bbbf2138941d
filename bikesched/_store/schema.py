"""Creating, upgrading and verifying the tables."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

import asyncpg

from bikesched._model.errors import DatabaseError, SchemaError
from bikesched._store.session import Session, quoted

OLDEST_SERVER = 14
_MIGRATION_LOCK = 0x62696B6573636864


@cache
def migrations() -> list[str]:
    """The SQL of each version, oldest first. A version is a folder, and its files run in order of their names."""
    folders = sorted((files(__package__) / "migrations").iterdir(), key=lambda folder: folder.name)
    return [
        "\n".join(part.read_text("utf-8") for part in sorted(f.iterdir(), key=lambda part: part.name)) for f in folders
    ]


def migration_script(schema: str | None, installed: int = 0) -> str:
    """SQL that brings a schema from version `installed` to the newest. It must run as one transaction."""
    target = "quote_ident(current_schema())" if schema is None else _literal(quoted(schema))
    parts = [
        f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK});",
        "SELECT set_config('bikesched.search_path', current_setting('search_path'), true);",
        f"SELECT set_config('search_path', {target} || ', pg_temp', true);",
        "CREATE TABLE IF NOT EXISTS bikesched_migrations (version integer PRIMARY KEY, at timestamptz DEFAULT now());",
    ]
    for version, sql in enumerate(migrations()[installed:], installed + 1):
        parts += [f"INSERT INTO bikesched_migrations VALUES ({version});", sql]
    return "\n".join([*parts, "SELECT set_config('search_path', current_setting('bikesched.search_path'), true);\n"])


async def settle_schema(session: Session, wanted: str | None, migrate: bool) -> None:
    """Find the schema, set it on the session, and see that it is this release's."""
    server, installed = await _inspect(session, wanted)
    if installed < len(migrations()) and migrate:
        script = migration_script(session.schema, installed)
        if not server["has_schema"]:
            lock = f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK});"
            script = f"{lock} CREATE SCHEMA IF NOT EXISTS {quoted(session.schema)};\n{script}"
        try:
            # One message is one transaction, which the server finishes or undoes whatever becomes of this process.
            await session.connection.execute(f"SET LOCAL statement_timeout = 0;\n{script}")
        except (asyncpg.UniqueViolationError, asyncpg.DuplicateSchemaError, asyncpg.DuplicateTableError):
            if (await _inspect(session, wanted))[1] == installed:  # otherwise another process came first
                raise
        except asyncpg.InsufficientPrivilegeError as error:
            raise SchemaError(
                f"cannot create bikesched's tables in schema {session.schema!r}: {error.args[0]}. Grant this role the "
                "CREATE privilege, or run `bikesched migrate` as a role that has it"
            ) from None
        _, installed = await _inspect(session, wanted)
    if installed > len(migrations()):
        raise SchemaError(
            f"the tables in schema {session.schema!r} are at version {installed}, from a newer release of bikesched; "
            f"this one knows version {len(migrations())}. Upgrade bikesched"
        )
    if installed < len(migrations()):
        found = f"at version {installed} of {len(migrations())}" if installed else "missing"
        raise SchemaError(
            f"bikesched's tables in schema {session.schema!r} are {found}, and migrate=False. "
            "Run `bikesched migrate`, or await bikesched.migrate()"
        )


async def _inspect(session: Session, wanted: str | None) -> tuple[asyncpg.Record, int]:
    [server] = await session.fetch("inspect_server", wanted)
    if server["version"] < OLDEST_SERVER * 10_000:
        raise DatabaseError(f"PostgreSQL {OLDEST_SERVER} or later is needed; this is {server['version'] // 10_000}")
    if server["encoding"] not in ("UTF8", "SQL_ASCII"):  # the second stores any bytes as they come
        raise DatabaseError(
            f"the database's encoding is {server['encoding']}, which cannot hold every payload, result or error. "
            "Use a database that was created with ENCODING 'UTF8'"
        )
    if server["isolation"] != "read committed":  # only behind a pooler, where it cannot be set for a session
        raise DatabaseError(
            f"bikesched's own transactions must be READ COMMITTED, not {server['isolation'].upper()}. "
            "Set it for bikesched's role: ALTER ROLE ... SET default_transaction_isolation = 'read committed'"
        )
    if server["schema"] is None:
        raise SchemaError("the connection's search_path names no schema that this role may use: pass schema=")
    session.schema = server["schema"]
    return server, (await session.fetch("schema_version"))[0][0] if server["has_tables"] else 0


def _literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
