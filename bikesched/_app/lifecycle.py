"""Starting and stopping the node of a `Bikesched`."""

from __future__ import annotations

import asyncio
import contextvars
import os
from dataclasses import replace
from typing import Protocol

from bikesched._app.config import Config
from bikesched._base.arguments import flag
from bikesched._base.errors import UsageError
from bikesched._base.tasks import spawn
from bikesched._node.node import Application, Node
from bikesched._run.context import remote_run, running, stepping
from bikesched._run.workers.crossing import ThisProcess


class StartStop(Protocol):
    async def start(self, work: bool | None = None) -> None: ...
    async def stop(self) -> None: ...


class Lifecycle:
    """Makes a new node at each `start`, from the application and the config as they are then.

    Attributes:
        controller: If set, it receives the calls of `Bikesched.start` and `stop`, and decides which to pass on.
            The test harness uses this to keep a node running across an app's lifespan.
    """

    def __init__(self, application: Application, config: Config) -> None:
        self.application = application
        self.config = config
        self.controller: StartStop | None = None
        self._latest: NodeTask | None = None

    @property
    def task(self) -> NodeTask | None:
        """The task of the node that is starting, running or stopping, if there is one."""
        task = self._latest
        return None if task is None or task.ended else task

    async def start(self, work: bool | None = None) -> None:
        if self.task is not None:
            raise UsageError("this Bikesched is started already; stop() it first")
        config = self.config
        if work is not None:
            config = replace(config, settings=replace(config.settings, work=flag(work, "work")))
        if ThisProcess.imports_script:
            raise UsageError(
                "a worker process imports your script, and must not run it again: start bikesched under "
                '`if __name__ == "__main__":`'
            )
        if ThisProcess.is_worker:  # a module may start its node when it is imported
            config = replace(config, settings=replace(config.settings, work=False))
        self._latest = NodeTask(self.application, config)
        await self._latest.started()

    async def stop(self) -> None:
        if (task := self.task) is not None:
            await task.stop()

    def node(self) -> Node:
        """The started node, for use on its own event loop. Raises `UsageError` otherwise."""
        task = self._latest
        if task is None or task.node is None or task.ended:
            raise UsageError(
                "this Bikesched is not started: await bikesched.start() first, or pass bikesched.lifespan to your app"
            )
        if task.loop is not asyncio.get_running_loop():
            raise UsageError(
                "this Bikesched was started on another event loop, and can be awaited only there. "
                "From other threads, use bikesched.sync"
            )
        return task.node

    def node_if_started(self) -> Node | None:
        """Unlike `node`, this may be called from any thread."""
        return None if (task := self.task) is None else task.node


class NodeTask:
    """Runs one node in an asyncio task of its own, so that one task may start it and another stop it."""

    def __init__(self, application: Application, config: Config) -> None:
        self.node: Node | None = None
        self.loop = asyncio.get_running_loop()
        self._pid = os.getpid()  # Forks are detected by pid, because uWSGI runs no fork hooks.
        self._started = asyncio.Event()
        self._stop = asyncio.Event()
        # A handler may start a node, whose tasks must not count as part of that handler's run.
        context = contextvars.copy_context()
        context.run(running.set, None)
        context.run(remote_run.set, None)
        context.run(stepping.set, None)
        self._task = spawn(self._run(application, config), context)
        self._task.add_done_callback(lambda _: self._started.set())

    @property
    def ended(self) -> bool:
        """Also true in a forked child and once the loop is closed, where the node can no longer be stopped."""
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
        else:  # The start may be stuck on an unresponsive server, or on another node's migration.
            await self._abort()

    async def _abort(self) -> None:
        if not self._task.cancelling():  # A second cancel would interrupt the clean-up.
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self, application: Application, config: Config) -> None:
        try:
            async with config.open_database(config.settings.migrate) as database:
                application = replace(application, resources=config.resources)
                # Set this early so that opening and closing the resources can schedule jobs.
                self.node = Node(application, config.settings, database, config.listen_connector(database))
                async with self.node.running():
                    self._started.set()
                    await self._stop.wait()
        finally:
            self.node = None
