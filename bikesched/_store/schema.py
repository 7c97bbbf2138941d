"""Finding the schema, and seeing to it that this release can use it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import asyncpg

from bikesched._base.errors import DatabaseError, DatabaseUnavailable, SchemaError
from bikesched._store.connector import Connector
from bikesched._store.release import release
from bikesched._store.scripts import install_script
from bikesched._store.session import Session, quoted
from bikesched._store.upgrade import Upgrade, upgrade_lock

OLDEST_SERVER = 14


@dataclass(frozen=True, slots=True)
class Installed:
    """The versions in a schema. Both are 0 where there are no tables."""

    version: int = 0
    oldest_client: int = 0


async def settle_schema(session: Session, connector: Connector, wanted: str | None, migrate: bool) -> Installed:
    """Find the schema and set it on the session. Raises `SchemaError` if this release cannot use it."""
    try:
        installed, own = await _inspect(session, wanted or await _default_schema(session, connector)), release().version
    except asyncpg.InsufficientPrivilegeError:
        await _check_privileges(session)
        raise
    try:
        if migrate and not installed.version:
            installed = await _install(session)
        if migrate and installed.version < own:
            installed = await _upgrade(session, connector)
        await _follow_renaming(session, connector, migrate)
    except asyncpg.InsufficientPrivilegeError as error:
        verb, needed = ("upgrade", "owns them") if installed.version else ("create", "has the CREATE privilege")
        raise SchemaError(
            f"cannot {verb} bikesched's tables in schema {session.schema!r}: {error.args[0]}. "
            f"Run `bikesched migrate` as a role that {needed}"
        ) from None
    if installed.oldest_client > own:
        raise SchemaError(
            f"the tables in schema {session.schema!r} are at version {installed.version}, from a newer release of "
            f"bikesched, and no longer serve this one's version {own}. Upgrade bikesched"
        )
    if installed.version < own:
        found = f"at version {installed.version} of {own}" if installed.version else "missing"
        raise SchemaError(
            f"bikesched's tables in schema {session.schema!r} are {found}. Run `bikesched migrate`, or await "
            "bikesched.migrate(), or start a node without migrate=False"
        )
    await _check_privileges(session)
    return installed


async def installed_version(session: Session) -> Installed:
    rows = await session.fetch("schema_version")
    return Installed(**rows[0]) if rows else Installed()


async def _install(session: Session) -> Installed:
    try:
        # One message is one transaction, which the server finishes or undoes whatever becomes of this process.
        await session.connection.execute(f"SET LOCAL statement_timeout = 0;\n{install_script(session.schema)}")
    except (asyncpg.UniqueViolationError, asyncpg.DuplicateSchemaError, asyncpg.DuplicateTableError):
        if not (await _inspect(session, session.schema)).version:  # otherwise another process came first
            raise
    return await installed_version(session)


async def _upgrade(session: Session, connector: Connector) -> Installed:
    async with upgrade_lock(connector, session.schema):
        try:
            installed = await installed_version(session)
        except DatabaseUnavailable as error:
            hint = ". Behind a pooler, an upgrade needs two server connections" if connector.pooled else ""
            raise DatabaseUnavailable(f"{error}{hint}") from None
        if installed.version < release().version:
            connection = await connector.open()
            try:
                await Upgrade(Session(connection, session.schema), connector.pooled).run(installed.version)
            finally:
                connection.terminate()
    return await installed_version(session)


async def _follow_renaming(session: Session, connector: Connector, migrate: bool) -> None:
    misdirected = await session.fetch("misdirected_functions", session.schema)
    if migrate and misdirected:
        async with upgrade_lock(connector, session.schema):
            await session.connection.execute("".join(f"{row['remedy']};" for row in misdirected))
    elif any(row["own"] for row in misdirected):
        raise SchemaError(
            f"schema {session.schema!r} has been renamed, and its functions still use the tables under the old name. "
            "Run `bikesched migrate` on it, or await bikesched.migrate()"
        )


async def _check_privileges(session: Session) -> None:
    if missing := await session.fetch("missing_privileges", session.schema):
        lacks = ", ".join(f"the {row['privilege']} privilege on {row['example']}" for row in missing)
        role = (await session.fetch("inspect_server", session.schema))[0]["role"]
        grants = " ".join(
            f"GRANT {', '.join(row['privilege'] for row in rows)} ON {target} {quoted(session.schema)} TO {role};"
            for target, rows in groupby(missing, itemgetter("target"))
        )
        raise DatabaseError(f"permission denied: this role lacks {lacks}. As the tables' owner, run: {grants}")


async def _default_schema(session: Session, connector: Connector) -> str | None:
    """The first schema of the DSN's search_path, where a pooler keeps that from being the connection's own."""
    if not connector.transaction_setup:
        return None
    async with session.atomic():
        await session.guard(session.connection.execute(connector.transaction_setup))
        [server] = await session.fetch("inspect_server", None)
    return _require_schema(server["schema"])


def _require_schema(found: str | None) -> str:
    if found is None:
        raise SchemaError("the connection's search_path names no schema that this role may use: pass schema=")
    return found


async def _inspect(session: Session, wanted: str | None) -> Installed:
    [server] = await session.fetch("inspect_server", wanted)
    if server["version"] < OLDEST_SERVER * 10_000:
        raise DatabaseError(f"PostgreSQL {OLDEST_SERVER} or later is needed; this is {server['version'] // 10_000}")
    if server["encoding"] not in ("UTF8", "SQL_ASCII"):  # SQL_ASCII stores any bytes as they come
        raise DatabaseError(
            f"the database's encoding is {server['encoding']}, which cannot hold every payload, result or error. "
            "Use a database that was created with ENCODING 'UTF8'"
        )
    if server["isolation"] != "read committed":  # only behind a pooler, where it cannot be set for a session
        raise DatabaseError(
            f"bikesched's own transactions must be READ COMMITTED, not {server['isolation'].upper()}. "
            "Set it for bikesched's role: ALTER ROLE ... SET default_transaction_isolation = 'read committed'"
        )
    session.schema = _require_schema(server["schema"])
    return await installed_version(session) if server["has_tables"] else Installed()
