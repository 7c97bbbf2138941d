"""Starting and stopping a node. It lives in a task of its own, so any task may do either."""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg

from bikesched._base.errors import InvalidArgument, UsageError, WrongType
from bikesched._base.tasks import spawn
from bikesched._embedded import Embedded
from bikesched._model.settings import Settings
from bikesched._node.node import Application, Node
from bikesched._run.context import running, stepping
from bikesched._store.connector import ConnectFunction, Connector
from bikesched._store.database import Database
from bikesched._store.dsn import Dsn, parse_dsn

Source = Dsn | ConnectFunction | Embedded | None


def source_of(database: object) -> Source:
    if isinstance(database, str):
        return parse_dsn(database)
    if database is None or isinstance(database, Embedded):
        return database
    if callable(database) and not isinstance(database, asyncpg.Pool | type):
        return database
    raise WrongType(
        "database must be a DSN, an async function that returns a new asyncpg connection, or Embedded(folder), not "
        f"{type(database).__name__}. bikesched keeps a few connections of its own, so that yours cannot starve it"
    )


@asynccontextmanager
async def opened(source: Source, settings: Settings, migrate: bool) -> AsyncIterator[Database]:
    async with AsyncExitStack() as stack:
        if source is None:
            if not (dsn := os.environ.get("BIKESCHED_DSN", "").strip()):
                raise InvalidArgument(
                    "no database: pass a DSN as Bikesched(database), or set BIKESCHED_DSN. "
                    "To try it out with no server, pass Embedded(folder)"
                )
            source = parse_dsn(dsn, "BIKESCHED_DSN")
        elif isinstance(source, Embedded):
            source = parse_dsn(await stack.enter_async_context(source.running()))
        database = await Database.open(Connector(source, settings.statement_timeout), settings, migrate)
        stack.callback(database.close)
        yield database


class Life:
    """One stretch from `start()` to `stop()`."""

    def __init__(self, application: Application, settings: Settings, source: Source, listen_dsn: Dsn | None) -> None:
        self.node: Node | None = None
        self.loop = asyncio.get_running_loop()
        self._pid = os.getpid()  # and no fork hook, since uWSGI calls none
        self._started = asyncio.Event()
        self._stop = asyncio.Event()
        context = contextvars.copy_context()
        context.run(running.set, None)
        context.run(stepping.set, None)
        self._task = spawn(self._live(application, settings, source, listen_dsn), context)
        self._task.add_done_callback(lambda _: self._started.set())

    @property
    def over(self) -> bool:
        """Also in a forked child, and after its loop was closed: there it cannot be stopped, only left behind."""
        return self._task.done() or self.loop.is_closed() or self._pid != os.getpid()

    async def started(self) -> None:
        try:
            await self._started.wait()
        except asyncio.CancelledError:
            await self._abort()
            raise
        if self._task.cancelled():
            raise UsageError("bikesched was stopped before it had started")
        if self._task.done():
            self._task.result()

    async def stop(self) -> None:
        if self.loop is not asyncio.get_running_loop():
            raise UsageError("stop() must be awaited on the event loop that start() was")
        self._stop.set()
        if self._started.is_set():
            await asyncio.shield(self._task)
        else:  # a start can wait long: for a silent server, or for another's migration
            await self._abort()

    async def _abort(self) -> None:
        if not self._task.cancelling():  # a second cancel would cut the cleaning up short
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _live(self, application: Application, settings: Settings, source: Source, listen_dsn: Dsn | None) -> None:
        try:
            async with opened(source, settings, settings.migrate) as database:
                listen_to = Connector(listen_dsn, settings.statement_timeout) if listen_dsn else database.connector
                # Set this early so that opening and closing the resources can schedule jobs.
                self.node = Node(application, settings, database, listen_to)
                async with self.node.running():
                    self._started.set()
                    await self._stop.wait()
        finally:
            self.node = None
