"""A real PostgreSQL server, and an empty database on it for each test."""

import asyncio
import os
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlencode

import pytest

from bikesched import Embedded
from bikesched._store.dsn import parse_dsn


def dsn_with(dsn, **changes):
    """The same DSN with another host, port, user, password, database or option, as a URL that asyncpg takes."""
    parsed = parse_dsn(dsn)
    host, port = parsed.hosts[0]
    parts = {"host": host, "port": port, "user": parsed.user, "password": parsed.password, "database": parsed.database}
    parts = {key: value for key, value in (parts | parsed.options | changes).items() if value is not None}
    user, password, database = (quote(parts.pop(key, ""), safe="") for key in ("user", "password", "database"))
    address = "" if parts.get("host", "/").startswith("/") else f"{parts.pop('host')}:{parts.pop('port', 5432)}"
    url = f"postgresql://{user}{':' + password if password else ''}@{address}/{database}"
    return f"{url}?{urlencode(parts, quote_via=quote)}" if parts else url


async def execute(dsn, statement):
    """Run one statement on a connection of its own."""
    connection = await parse_dsn(dsn).connect(timeout=60)
    try:
        await connection.execute(statement)
    finally:
        await connection.close()


@pytest.fixture(scope="session")
def server_dsn():
    """The server in BIKESCHED_TEST_DSN, or an embedded one. Each xdist worker has its own."""
    if configured := os.environ.get("BIKESCHED_TEST_DSN"):
        yield dsn_with(configured)
        return
    with tempfile.TemporaryDirectory(prefix="bikesched-tests-") as folder, Embedded(folder).running_sync() as dsn:
        yield dsn


@pytest.fixture(scope="session")
def _in_background(server_dsn):
    """Runs statements in order on a thread, so that sync and async tests can both have a database."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda statement: thread.submit(asyncio.run, execute(server_dsn, statement))


@pytest.fixture
def dsn(server_dsn, _in_background):
    """A fresh, empty database."""
    name = f"test_{uuid.uuid4().hex}"
    _in_background(f"CREATE DATABASE {name} TEMPLATE template0").result()
    yield dsn_with(server_dsn, database=name)
    _in_background(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)").result()


@pytest.fixture
async def db(dsn):
    """An asyncpg connection to the test's database."""
    connection = await parse_dsn(dsn).connect()
    yield connection
    connection.terminate()
