"""All that the harness knows of bikesched's private parts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from bikesched import Bikesched, UsageError
from bikesched._base import arguments as check
from bikesched._base.arguments import Duration
from bikesched._model.observations import Observer
from bikesched._node.node import Node, Resources
from bikesched._run.node_context import Middleware
from bikesched._store.dsn import parse_dsn
from bikesched._store.session import Connection, quoted

__all__ = ["Connection", "Duration", "Nodes", "check", "diverted", "parse_dsn", "quoted", "schema_of"]

SHUTDOWN_TIMEOUT = 1.0  # a test that has ended has no use for what its handlers would still do


def schema_of(bikesched: Bikesched) -> str | None:
    return bikesched._settings.schema


@contextmanager
def diverted(
    bikesched: Bikesched, dsn: str, resources: Resources | None, observer: Observer, middleware: Middleware | None
) -> Iterator[None]:
    """Point an instance at a test's database, and afterwards put back all that was changed."""
    if _node_of(bikesched) is not None:
        raise UsageError("this Bikesched is started already. Start the harness first, and then your app's lifespan")
    # Retention runs by real time, so after a leap it would delete ended jobs at a random point of the test.
    settings = replace(
        bikesched._settings,
        work=True,
        migrate=True,
        retention=None,
        failed_retention=None,
        shutdown_timeout=SHUTDOWN_TIMEOUT,
    )
    changes: list[tuple[object, str, object]] = [
        (bikesched, "_source", parse_dsn(dsn, "dsn")),
        (bikesched, "_listen_dsn", None),
        (bikesched, "_settings", settings),
        (bikesched._application, "resources", resources or bikesched._application.resources),
    ]
    with ExitStack() as undo:
        # Connections that the blocking face has made on first use must not serve the other database's time.
        bikesched.sync.stop()
        undo.callback(bikesched.sync.stop)
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        undo.callback(bikesched._observers.remove, bikesched.observe(observer))
        if middleware is not None:
            bikesched._middleware.insert(0, middleware)
            undo.callback(bikesched._middleware.remove, middleware)
        yield


def _node_of(bikesched: Bikesched) -> Node | None:
    life = bikesched._life
    return None if life is None or life.over else life.node


class Nodes(list[Bikesched]):
    """The instances that share a clock. Those that are stopped count for nothing."""

    def _live(self) -> list[Node]:
        return [node for node in map(_node_of, self) if node is not None]

    def _dispatchers(self) -> list[Any]:
        return [node.worker.dispatcher for node in self._live() if node.worker is not None]

    @property
    def working(self) -> bool:
        return any(dispatcher.runs or dispatcher.exchanges for dispatcher in self._dispatchers())

    @property
    def awaited(self) -> bool:
        """Whether somebody waits for the end of a job that is not running."""
        running = {job_id for dispatcher in self._dispatchers() for job_id in list(dispatcher.runs)}
        return any(job_id not in running for node in self._live() for job_id in list(node.results.watches))

    @property
    def names(self) -> list[str]:
        return [name for node in self._live() for name in node.context.handlers]

    def take(self, lane: str) -> bool:
        name, queue, *_ = lane.split("\t")
        return any(
            name in n.context.handlers and queue in (n.settings.queues or [queue]) for n in self._live() if n.worker
        )

    def wake(self) -> None:
        """Make them look at the clock."""
        if not self._dispatchers():
            raise UsageError("the harness's Bikesched has been stopped, so no job can run: await bikesched.start()")
        for node in self._live():
            if node.worker is not None:
                node.loop.call_soon_threadsafe(node.worker.wake)
