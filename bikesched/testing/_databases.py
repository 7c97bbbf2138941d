"""Throwaway databases, on the server in BIKESCHED_TEST_DSN or on an embedded one."""

from __future__ import annotations

import asyncio
import atexit
import os
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import cache

import anyio.to_thread
import asyncpg

from bikesched import Bikesched, Embedded
from bikesched.testing._seam import parse_dsn

EMPTY = "template0"


@contextmanager
def server() -> Iterator[str]:
    if dsn := os.environ.get("BIKESCHED_TEST_DSN", "").strip():
        yield dsn
        return
    with tempfile.TemporaryDirectory(prefix="bikesched-tests-") as folder, Embedded(folder).running_sync() as dsn:
        yield dsn


def dsn_of(server: str, database: str) -> str:
    """Another database of the same server, as a URL that asyncpg takes too."""
    return parse_dsn(server, "BIKESCHED_TEST_DSN").url(dbname=database)


async def execute(dsn: str, *statements: str) -> None:
    connection = await parse_dsn(dsn, "BIKESCHED_TEST_DSN").connect()
    try:
        for statement in statements:
            await connection.execute(statement)
    finally:
        await connection.close()


async def create(server_dsn: str, template: str) -> str:
    name = f"bikesched_test_{uuid.uuid4().hex}"
    # Nothing in it outlives the test, so a commit need not wait for the disk.
    no_waiting = f"ALTER DATABASE {name} SET synchronous_commit = off"
    await execute(server_dsn, f"CREATE DATABASE {name} TEMPLATE {template}", no_waiting)
    return name


async def drop(server_dsn: str, name: str) -> None:
    try:
        await execute(server_dsn, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
    except asyncpg.InsufficientPrivilegeError:  # an ordinary role may not force autovacuum out; a plain drop ends it
        own = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}' AND usename = user"
        await execute(server_dsn, own, f"DROP DATABASE IF EXISTS {name}")


@cache
def _server_until_exit() -> str:
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(server())


@asynccontextmanager
async def fresh_database() -> AsyncIterator[str]:
    """For a harness outside pytest, where nothing says whether another test will follow."""
    server_dsn = await anyio.to_thread.run_sync(_server_until_exit)
    name = await create(server_dsn, EMPTY)
    try:
        yield dsn_of(server_dsn, name)
    finally:
        await drop(server_dsn, name)


class Stock:
    """Databases for a run of many tests. Threads make the next one, and drop the last, while a test runs."""

    def __init__(self, server_dsn: str) -> None:
        self._server = server_dsn
        self._maker = ThreadPoolExecutor(1, "bikesched-create")
        self._dropper = ThreadPoolExecutor(1, "bikesched-drop")
        self._templates: dict[str | None, str] = {}
        self._spares: dict[str, Future[str]] = {}
        self._drops: list[Future[None]] = []

    def template(self, schema: str | None) -> str:
        """A database that has bikesched's tables in that schema."""
        if schema not in self._templates:
            name = self._make(EMPTY).result()
            try:
                self._maker.submit(asyncio.run, Bikesched(dsn_of(self._server, name), schema=schema).migrate()).result()
            except BaseException:
                self._discard(name)
                raise
            self._templates[schema] = name
        return self._templates[schema]

    @contextmanager
    def lend(self, template: str) -> Iterator[str]:
        name = (self._spares.pop(template, None) or self._make(template)).result()
        self._spares[template] = self._make(template)
        try:
            yield dsn_of(self._server, name)
        finally:
            self._discard(name)

    def close(self) -> None:
        self._maker.shutdown()
        for name in (*(s.result() for s in self._spares.values() if not s.exception()), *self._templates.values()):
            self._discard(name)
        self._dropper.shutdown()
        for dropped in self._drops:
            dropped.result()

    def _make(self, template: str) -> Future[str]:
        return self._maker.submit(asyncio.run, create(self._server, template))

    def _discard(self, name: str) -> None:
        self._drops.append(self._dropper.submit(asyncio.run, drop(self._server, name)))
