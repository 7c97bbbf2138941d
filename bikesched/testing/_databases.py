"""Throwaway databases, on the server in BIKESCHED_TEST_DSN or on an embedded one."""

from __future__ import annotations

import asyncio
import atexit
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import cache

import anyio.to_thread

from bikesched import Bikesched, Embedded
from bikesched._store.dsn import parse_dsn
from bikesched._store.scratch_databases import EMPTY_TEMPLATE, create_database, drop_database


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


@cache
def _server_until_exit() -> str:
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(server())


@asynccontextmanager
async def fresh_database() -> AsyncIterator[str]:
    """A new database for a harness outside pytest. Its server runs until exit, in case more tests follow."""
    server_dsn = await anyio.to_thread.run_sync(_server_until_exit)
    name = await create_database(server_dsn, EMPTY_TEMPLATE)
    try:
        yield dsn_of(server_dsn, name)
    finally:
        await drop_database(server_dsn, name)


class DatabaseSupply:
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
            name = self._make(EMPTY_TEMPLATE).result()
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
        return self._maker.submit(asyncio.run, create_database(self._server, template))

    def _discard(self, name: str) -> None:
        self._drops.append(self._dropper.submit(asyncio.run, drop_database(self._server, name)))
