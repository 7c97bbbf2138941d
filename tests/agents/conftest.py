"""The tests here share one database, since making one takes longer than most of them."""

import asyncio
import uuid

import pytest

from tests.support.databases import dsn_with, execute


@pytest.fixture(scope="package")
def dsn(server_dsn):
    name = f"test_{uuid.uuid4().hex}"
    asyncio.run(execute(server_dsn, f"CREATE DATABASE {name} TEMPLATE template0"))
    yield dsn_with(server_dsn, database=name)
    asyncio.run(execute(server_dsn, f"DROP DATABASE {name} WITH (FORCE)"))
