"""The PostgreSQL server that measurements share, and a database of its own for each."""

import gc
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg


@contextmanager
def running_server() -> Iterator[str]:
    """Yield BIKESCHED_BENCH_DSN, a superuser's URL, or else the DSN of a temporary embedded server."""
    if dsn := os.environ.get("BIKESCHED_BENCH_DSN"):
        yield dsn
        return
    from bikesched import Embedded  # here, so that a peer's process never loads bikesched

    with tempfile.TemporaryDirectory() as folder, Embedded(Path(folder)).running_sync() as dsn:
        yield dsn


@asynccontextmanager
async def connected(dsn: str) -> AsyncIterator["asyncpg.Connection[asyncpg.Record]"]:
    """Yield a connection that is closed afterwards."""
    connection = await asyncpg.connect(dsn)
    try:
        yield connection
    finally:
        await connection.close()


@asynccontextmanager
async def fresh_database(server: str, *, copy_of: str | None = None) -> AsyncIterator[str]:
    """Yield the DSN of a new database, empty or a copy of the one at the DSN `copy_of`, and drop it afterwards."""
    name = f"bench_{secrets.token_hex(6)}"
    template = urlsplit(copy_of).path[1:] if copy_of else "template0"
    url = urlsplit(server)
    async with connected(server) as connection:
        await connection.execute(f'CREATE DATABASE {name} TEMPLATE "{template}"')
    try:
        yield f"postgresql://{url.netloc}/{name}?{url.query}".rstrip("?")
    finally:
        async with connected(server) as connection:
            await connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


async def settle(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    """Do now what would otherwise fall in the middle of a measurement: analyze, checkpoint and collect garbage."""
    gc.collect()
    # Like autovacuum, skip tables that are still small: statistics that call them empty make for bad plans.
    filled = await connection.fetch(
        "SELECT relid::regclass::text FROM pg_stat_user_tables WHERE pg_relation_size(relid) > 65536"
    )
    for (table,) in filled:
        await connection.execute(f"ANALYZE {table}")
    await connection.execute("CHECKPOINT")


async def describe_server(server: str) -> str:
    """Name the server's version and main settings. A server whose commits are not durable is refused."""
    async with connected(server) as connection:
        rows = await connection.fetch("SELECT name, current_setting(name) FROM pg_settings")
    settings = {row[0]: row[1] for row in rows}
    for name in ("fsync", "synchronous_commit"):
        if settings[name] == "off":
            raise SystemExit(f"The server has {name} off, but figures must come from durable commits.")
    return f"PostgreSQL {settings['server_version'].split()[0]} (fsync on, shared_buffers {settings['shared_buffers']})"


async def slow_down_flushes(dsn: str, seconds: float) -> None:
    """Imitate a slower disk for the database's new connections: each flush of the WAL first waits that long."""
    async with connected(dsn) as connection:
        name = await connection.fetchval("SELECT quote_ident(current_database())")
        await connection.execute(f"ALTER DATABASE {name} SET commit_delay = {seconds * 1e6:.0f}")
        await connection.execute(f"ALTER DATABASE {name} SET commit_siblings = 0")
