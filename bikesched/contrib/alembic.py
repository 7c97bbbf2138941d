"""For teams whose schema belongs to Alembic: bikesched's tables in a revision, and out of autogenerate's way."""

from __future__ import annotations

from bikesched._base.errors import MissingExtra
from bikesched._model.settings import schema_of
from bikesched._store.scripts import upgrade_statement

try:
    from alembic import op
    from sqlalchemy import DDL
except ImportError:
    raise MissingExtra("bikesched.contrib.alembic", "alembic") from None

__all__ = ["include_name", "include_object", "migration_sql", "upgrade"]


def upgrade(schema: str | None = None) -> None:
    """In a revision: create bikesched's tables, or bring them up to this release. If they are, it does nothing."""
    sql, context = migration_sql(schema), op.get_context()
    if context.as_sql:  # compiled for a driver such as psycopg, each % would be printed twice
        context.impl.static_output(f"{sql};")
    else:
        op.execute(DDL(sql.replace("%", "%%")))  # type: ignore[no-untyped-call]


def migration_sql(schema: str | None = None) -> str:
    """What `upgrade` runs: one statement, which any driver or migration tool can send."""
    return upgrade_statement(None if schema is None else schema_of(schema))


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """For `context.configure(include_name=...)`: autogenerate then never proposes to drop bikesched's tables."""
    return not (type_ == "table" and name is not None and name.startswith("bikesched_"))


def include_object(item: object, name: str | None, type_: str, reflected: bool, compare_to: object) -> bool:
    """The same filter, for `context.configure(include_object=...)`."""
    return include_name(name, type_, {})
