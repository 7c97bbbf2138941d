"""Installing and upgrading as SQL text, for `start()`, `bikesched migrate --sql` and Alembic.

A `schema` of None is the connection's default schema, whatever that is when the script runs.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from hashlib import sha256

from bikesched._base.arguments import MAX_INT, MAX_KEY, MAX_NAME, MAX_SECONDS
from bikesched._codec.differences import MAX_DEPTH
from bikesched._model.info import EXACT_UP_TO, JobState
from bikesched._model.mailboxes import MAX_UNREAD
from bikesched._model.new_jobs import EVENT_TTL, MAX_METADATA
from bikesched._model.settings import DEFAULT_MAX_PAYLOAD
from bikesched._store.release import (
    MigrationStep,
    StepKind,
    function_definitions,
    read_sql,
    release,
    table_definitions,
    table_names,
)
from bikesched._store.session import quoted

# While a statement waits for a table's lock, all later ones queue behind it. So it gives up soon, and is tried again.
LOCK_TIMEOUT = "200ms"

# What `:settings` stands for in a function's definition. A pooler or a caller's connection would not keep a session's.
# They make the function plan once and through indexes, however small a table is at the time. Bitmap scans are off
# because only plain index scans mark dead entries for the next scan to skip. Memoizing only costs time, since a
# batch looks each row up once.
_PLANNER_SETTINGS = (
    "SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off"
    " SET enable_memoize = off"
)

# What the other `:names` in functions/ stand for. Installed functions get a new value only with a new schema version.
_CONSTANTS = {
    "max_name": MAX_NAME,
    "max_key": MAX_KEY,
    "max_int": MAX_INT,
    "max_seconds": MAX_SECONDS,
    "max_payload": DEFAULT_MAX_PAYLOAD,
    "max_metadata": MAX_METADATA,
    "max_depth": MAX_DEPTH,
    "too_deep": MAX_DEPTH + 1,
    "event_ttl": EVENT_TTL.total_seconds(),
    "max_unread": MAX_UNREAD,
    "exact_up_to": EXACT_UP_TO,
    "job_states": f"'{{{','.join(JobState)}}}'",
    "live_states": f"'{{{','.join(state for state in JobState if not state.ended)}}}'",
}


def install_script(schema: str | None) -> str:
    """Creates this release's tables and functions where there are none. It must run as one transaction."""
    lock = f"SELECT pg_advisory_xact_lock({lock_key(schema)});\n"
    return lock + _create_schema(schema) + in_schema(schema, table_definitions() + _switch(schema))


def upgrade_statement(schema: str | None) -> str:
    """One statement that installs or upgrades, from any version, inside the caller's transaction."""
    # The same order as in `Upgrade`: the steps that go with the functions come last.
    steps = sorted(release().steps_after(1), key=lambda step: step.kind is StepKind.WITH_FUNCTIONS)
    migrations = "".join(
        f"IF installed BETWEEN 1 AND {step.version - 1} THEN {_inline(step)} END IF;\n" for step in steps
    )
    return "DO " + _dollar_quoted(
        _filled(
            "upgrade/in_one_statement.sql",
            schema=_schema_name(schema),
            lock_key=lock_key(schema),
            lock_timeout=literal(LOCK_TIMEOUT),
            version=release().version,
            refuse_old_nodes=_dollar_quoted(refuse_old_nodes()),
            tables=_dollar_quoted(table_definitions()),
            migrations=migrations,
            switch=_dollar_quoted(_switch(schema)),
        )
    )


def last_transaction(schema: str, steps: list[MigrationStep]) -> str:
    """What ends an upgrade. Until it commits, the schema has its old version and its old functions."""
    return "\n".join([*(step.sql for step in steps), _switch(schema)])


def refuse_old_nodes() -> str:
    return _filled("upgrade/refuse_old_nodes.sql", oldest_client=release().oldest_client)


def in_schema(schema: str | None, sql: str) -> str:
    """Runs `sql` with the schema as its search_path, inside a transaction whose later statements keep their own."""
    return (
        "SELECT set_config('bikesched.search_path', current_setting('search_path'), true);\n"
        f"SELECT set_config('search_path', quote_ident({_schema_name(schema)}) || ', pg_temp', true);\n"
        f"{sql}\n"
        "SELECT set_config('search_path', current_setting('bikesched.search_path'), true);\n"
    )


def lock_key(schema: str | None) -> str:
    """An expression for the key of the advisory lock that lets one process at a time change the schema."""
    return f"hashtextextended('bikesched migration ' || {_schema_name(schema)}, 0)"


def _switch(schema: str | None) -> str:
    """Replaces all functions and records the version."""
    search_path = "FROM CURRENT" if schema is None else f"= {quoted(schema)}, pg_temp"
    settings = f"SET search_path {search_path} {_PLANNER_SETTINGS}"
    functions = _substituted(function_definitions(), {"settings": settings, **_CONSTANTS})
    tables = table_names()
    names = re.findall(r"^CREATE (?:OR REPLACE )?FUNCTION (\w+)", table_definitions() + functions, re.MULTILINE)
    privileges = _filled(
        "upgrade/privileges.sql", table_names=f"'{{{','.join(tables)}}}'", function_names=f"'{{{','.join(names)}}}'"
    )
    return _filled(
        "upgrade/switch.sql",
        functions=functions,
        triggers=read_sql("triggers.sql"),
        privileges=privileges,
        version=release().version,
        oldest_client=release().oldest_client,
    )


def _inline(step: MigrationStep) -> str:
    """The step as PL/pgSQL."""
    execute = f"EXECUTE {_dollar_quoted(step.sql)}"
    if step.kind is StepKind.BATCHES:
        return f"LOOP {execute} INTO reached USING reached; EXIT WHEN reached IS NULL; END LOOP;"
    if step.kind is StepKind.INDEX:  # an upgrade that was killed may have left it, valid or not
        return f"DROP INDEX IF EXISTS {index_name(step)};" + (f" {execute};" if creates_index(step) else "")
    return f"{execute};"


def index_name(step: MigrationStep) -> str:
    name: str = re.findall(r"^(?:CREATE|CREATE UNIQUE|DROP) INDEX (\w+)", step.sql, re.MULTILINE)[0]
    return name


def creates_index(step: MigrationStep) -> bool:
    return re.search("^CREATE ", step.sql, re.MULTILINE) is not None


def _filled(path: str, **values: object) -> str:
    return _substituted(read_sql(path), values)


def _substituted(sql: str, values: Mapping[str, object]) -> str:
    """The SQL with each `:name` replaced by its value, as psql would."""
    return re.sub(rf"(?<!:):({'|'.join(values)})\b", lambda found: str(values[found[1]]), sql)


def _create_schema(schema: str | None) -> str:
    """Not IF NOT EXISTS, which needs the privilege to create schemas even if this one exists."""
    if schema is None:
        return ""
    create = f"IF to_regnamespace({literal(quoted(schema))}) IS NULL THEN CREATE SCHEMA {quoted(schema)}; END IF;"
    return f"DO {_dollar_quoted(f'BEGIN {create} END')};\n"


def _schema_name(schema: str | None) -> str:
    return "current_schema()" if schema is None else literal(schema)


def literal(text: str) -> str:
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def _dollar_quoted(text: str) -> str:
    tag = f"$bikesched_{sha256(text.encode()).hexdigest()[:24]}$"  # no text holds its own digest
    return tag + text + tag
