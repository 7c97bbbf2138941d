"""A real PostgreSQL server, and a fresh database on it for each test."""

import asyncio
import os
import shutil
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from bikesched import Bikesched, Embedded
from bikesched._store.dsn import parse_dsn

# The folders with tests of what a node does on an empty database.
INSTALLING = {"app", "cli", "integrations", "node", "store", "stress", "upgrade"}
MEMORY = "/dev/shm"


def dsn_with(dsn, **changes):
    """The same DSN with another host, port, user, password, database or option, as a URL that asyncpg takes."""
    return parse_dsn(dsn).url(**{"dbname" if key == "database" else key: value for key, value in changes.items()})


def keywords_of(dsn):
    """libpq's keywords for the DSN's first host, such as host, port, user and dbname."""
    return parse_dsn(dsn).hosts()[0]


async def execute(dsn, statement):
    """Run one statement on a connection of its own."""
    connection = await parse_dsn(dsn).connect(timeout=60)
    try:
        await connection.execute(statement)
    finally:
        await connection.close()


def _in_memory():
    """A folder in memory, if there is a large one. A disk is slow to make and drop each database's 500 files."""
    return MEMORY if os.path.isdir(MEMORY) and shutil.disk_usage(MEMORY).free > 6 * 2**30 else None


@pytest.fixture(scope="session")
def server_dsn():
    """The server in BIKESCHED_TEST_DSN, or an embedded one. Each xdist worker has its own."""
    if configured := os.environ.get("BIKESCHED_TEST_DSN"):
        yield dsn_with(configured)
        return
    with (
        tempfile.TemporaryDirectory(prefix="bikesched-tests-", dir=_in_memory()) as folder,
        Embedded(folder).running_sync() as dsn,
    ):
        yield dsn


@pytest.fixture(scope="session")
def _in_background(server_dsn):
    """Runs statements on threads, so that sync and async tests can both have a database."""
    with ThreadPoolExecutor(3) as threads:
        yield lambda statement: threads.submit(asyncio.run, execute(server_dsn, statement))


@pytest.fixture(scope="session")
def _template(server_dsn, _in_background):
    """A database with bikesched's tables. Copying it is quicker than creating them."""
    _in_background(f"CREATE DATABASE {(name := f'template_{uuid.uuid4().hex}')} TEMPLATE template0").result()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, Bikesched(dsn_with(server_dsn, database=name)).migrate()).result()
    yield name
    _in_background(f"DROP DATABASE {name}")


@pytest.fixture
def dsn(request, server_dsn, _in_background):
    """A fresh database. It is empty, unless the test's nodes would only begin by creating their tables."""
    used = set(request.fixturenames)
    has_tables = used & {"node", "producer"} or ("make_node" in used and request.path.parent.name not in INSTALLING)
    template = request.getfixturevalue("_template") if has_tables else "template0"
    _in_background(f"CREATE DATABASE {(name := f'test_{uuid.uuid4().hex}')} TEMPLATE {template}").result()
    yield dsn_with(server_dsn, database=name)
    _in_background(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


@pytest.fixture
async def db(dsn):
    """An asyncpg connection to the test's database."""
    connection = await parse_dsn(dsn).connect()
    yield connection
    connection.terminate()


@pytest.fixture
async def role(db):
    """A role with no privileges, whose password is "secret"."""
    name = f"role_{uuid.uuid4().hex}"
    await db.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'secret'")
    yield name
    await db.execute(f"DROP OWNED BY {name}; DROP ROLE {name}")
