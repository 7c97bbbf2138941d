"""Creating and dropping the throwaway databases of the test harness."""

from __future__ import annotations

import uuid

import asyncpg

from bikesched._store.dsn import parse_dsn

EMPTY_TEMPLATE = "template0"


async def create_database(server_dsn: str, template: str) -> str:
    """Copy the template, and return the name of the copy."""
    name = f"bikesched_test_{uuid.uuid4().hex}"
    # Nothing in it outlives the test, so a commit need not wait for the disk.
    no_waiting = f"ALTER DATABASE {name} SET synchronous_commit = off"
    await _execute(server_dsn, f"CREATE DATABASE {name} TEMPLATE {template}", no_waiting)
    return name


async def drop_database(server_dsn: str, name: str) -> None:
    try:
        await _execute(server_dsn, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
    except asyncpg.InsufficientPrivilegeError:  # An ordinary role cannot FORCE out autovacuum, but a plain DROP can.
        own = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}' AND usename = user"
        await _execute(server_dsn, own, f"DROP DATABASE IF EXISTS {name}")


async def _execute(dsn: str, *statements: str) -> None:
    connection = await parse_dsn(dsn, "BIKESCHED_TEST_DSN").connect()
    try:
        for statement in statements:
            await connection.execute(statement)
    finally:
        await connection.close()
