"""Keeping an instance running for a whole test, even though the app's lifespan starts and stops it too."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager

from bikesched import Bikesched, UsageError
from bikesched._app.internal import lifecycle_of

_AsyncCall = Callable[[], Coroutine[None, None, None]]


class LifespanController:
    """Receives an instance's `start` and `stop` calls while it is in a harness.

    A second start on the node's loop does nothing, and neither does the matching stop. A start on another loop, such
    as a `TestClient`'s, moves the node to that loop until the matching stop. That is allowed only if `movable`, which
    means that the harness has a loop of its own. An async test's loop is blocked while it uses a `TestClient`.
    """

    def __init__(self, bikesched: Bikesched, movable: bool) -> None:
        self._bikesched = bikesched
        self._movable = movable
        self._lifecycle = lifecycle_of(bikesched)
        self._harness_loop = asyncio.get_running_loop()
        self._node_loop: asyncio.AbstractEventLoop | None = None
        self._extra_starts = 0
        self._works = True

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._lifecycle.controller = self
        try:
            await self._bikesched.start()  # A subclass may have overridden this, and `stop`.
            yield
        finally:
            self._lifecycle.controller = None
            await self._stop_on_node_loop(self._bikesched.stop)

    async def start(self, work: bool | None = None) -> None:
        here = asyncio.get_running_loop()
        if self._node_loop is here:
            self._extra_starts += 1
            return
        if self._node_loop is not None and not self._movable:
            raise UsageError(
                "the harness runs this Bikesched on the test's event loop, and this is another. With TestClient, "
                "write a plain `def` test on the fixture bikesched_sync_harness, or on BlockingHarness. "
                "In an async test, use httpx.AsyncClient(transport=httpx.ASGITransport(app))"
            )
        await self._stop_on_node_loop(self._lifecycle.stop)
        await self._lifecycle.start(self._works)
        self._node_loop = here

    async def restart(self, works: bool) -> None:
        """Replace the node by one that runs jobs, or by one that only serves the test's calls."""

        async def replace_node() -> None:
            await self._lifecycle.stop()
            await self._lifecycle.start(works)

        self._works = works
        if self._node_loop is not None:
            await _run_on(self._node_loop, replace_node)

    async def stop(self) -> None:
        if self._extra_starts:
            self._extra_starts -= 1
            return
        await self._stop_on_node_loop(self._lifecycle.stop)
        if self._movable and asyncio.get_running_loop() is not self._harness_loop:
            await _run_on(self._harness_loop, self.start)

    async def _stop_on_node_loop(self, stop: _AsyncCall) -> None:
        loop, self._node_loop, self._extra_starts = self._node_loop, None, 0
        if loop is not None and loop.is_running():
            await _run_on(loop, stop)


async def _run_on(loop: asyncio.AbstractEventLoop, function: _AsyncCall) -> None:
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(), loop))
