"""For teams whose schema belongs to Alembic: bikesched's tables in a revision, and out of autogenerate's way."""

from __future__ import annotations

from hashlib import sha256

from bikesched._model.errors import MissingExtra
from bikesched._model.settings import schema_of
from bikesched._store.schema import migration_script, migrations
from bikesched._store.session import quoted

try:
    from alembic import op
    from sqlalchemy import DDL
except ImportError:
    raise MissingExtra("bikesched.contrib.alembic", "alembic") from None

__all__ = ["include_name", "include_object", "migration_sql", "upgrade"]

_UPGRADE = """
DECLARE
    target text := {target};
    installed integer := 0;
BEGIN
    IF to_regnamespace(target) IS NULL THEN
        EXECUTE 'CREATE SCHEMA ' || target;
    ELSIF to_regclass(target || '.bikesched_migrations') IS NOT NULL THEN
        EXECUTE 'SELECT coalesce(max(version), 0) FROM ' || target || '.bikesched_migrations' INTO installed;
    END IF;
    CASE installed
{scripts}    ELSE NULL;
    END CASE;
END
"""


def upgrade(schema: str | None = None) -> None:
    """In a revision: create bikesched's tables, or bring them up to this release. If they are, it does nothing."""
    op.execute(DDL(migration_sql(schema).replace("%", "%%")))  # type: ignore[no-untyped-call]


def migration_sql(schema: str | None = None) -> str:
    """What `upgrade` runs: one statement, which any driver or migration tool can send."""
    schema = None if schema is None else schema_of(schema)
    # One script for each version that the database may be at.
    scripts = "".join(
        f"    WHEN {installed} THEN EXECUTE {_dollar_quoted(migration_script(schema, installed))};\n"
        for installed in range(len(migrations()))
    )
    target = "quote_ident(current_schema())" if schema is None else _dollar_quoted(quoted(schema))
    return "DO " + _dollar_quoted(_UPGRADE.format(target=target, scripts=scripts))


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """For `context.configure(include_name=...)`: autogenerate then never proposes to drop bikesched's tables."""
    return not (type_ == "table" and name is not None and name.startswith("bikesched_"))


def include_object(item: object, name: str | None, type_: str, reflected: bool, compare_to: object) -> bool:
    """The same filter, for `context.configure(include_object=...)`."""
    return include_name(name, type_, {})


def _dollar_quoted(text: str) -> str:
    tag = f"$bikesched_{sha256(text.encode()).hexdigest()[:24]}$"  # no text holds its own digest
    return tag + text + tag
