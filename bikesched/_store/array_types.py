"""Telling asyncpg of PostgreSQL's built-in array types, which it would otherwise look up on every connection.

Those lookups cost a new backend about 15 ms, more than connecting and planning. Through a pooler they take up to a
second, since asyncpg turns JIT off for them with a setting that may reach another backend.
"""

from __future__ import annotations

from typing import Any

from bikesched._store.session import Connection

# The OIDs of each type and of its array, which are the same on every server. asyncpg knows text[] by itself.
_OIDS = {
    "bool": (16, 1000),
    "bytea": (17, 1001),
    "int8": (20, 1016),
    "int4": (23, 1007),
    "float8": (701, 1022),
    "timestamptz": (1184, 1185),
    "uuid": (2950, 2951),
}

# As rows of asyncpg's own lookup.
_ROWS: list[Any] = [
    {"oid": array, "ns": "pg_catalog", "name": f"_{name}", "elemtype": element, "elemdelim": b","}
    | dict.fromkeys(("basetype", "range_subtype", "attrtypoids"))
    for name, (element, array) in _OIDS.items()
]


def register_array_types(connection: Connection) -> None:
    connection.get_settings().register_data_types(_ROWS)
