"""Keeping an instance running for a whole test, though the app's lifespan starts and stops it too."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager

from bikesched import Bikesched, UsageError


class Lifespans:
    """Takes the place of an instance's `start` and `stop`.

    A further start on the node's loop does nothing, and neither does its stop. One on another loop, such as a
    `TestClient`'s, takes the node there until its stop. That needs `movable`: a test blocks its own loop meanwhile.
    """

    def __init__(self, bikesched: Bikesched, movable: bool) -> None:
        self._bikesched = bikesched
        self._movable = movable
        self._really_start, self._really_stop = bikesched.start, bikesched.stop
        self._home = asyncio.get_running_loop()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._extra_starts = 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        vars(self._bikesched).update(start=self._start, stop=self._stop)
        try:
            await self._start()
            yield
        finally:
            del self._bikesched.start, self._bikesched.stop
            await self._stop_where_it_runs()

    async def _start(self, work: bool | None = None) -> None:
        here = asyncio.get_running_loop()
        if self._loop is here:
            self._extra_starts += 1
            return
        if self._loop is not None and not self._movable:
            raise UsageError(
                "the harness runs this Bikesched on the test's event loop, and this is another. With TestClient, "
                "write a plain `def` test on the fixture bikesched_sync_harness, or on BlockingHarness. "
                "In an async test, use httpx.AsyncClient(transport=httpx.ASGITransport(app))"
            )
        await self._stop_where_it_runs()
        await self._really_start()
        self._loop = here

    async def _stop(self) -> None:
        if self._extra_starts:
            self._extra_starts -= 1
            return
        await self._stop_where_it_runs()
        if self._movable and asyncio.get_running_loop() is not self._home:
            await _on(self._home, self._start)

    async def _stop_where_it_runs(self) -> None:
        loop, self._loop, self._extra_starts = self._loop, None, 0
        if loop is not None and loop.is_running():
            await _on(loop, self._really_stop)


async def _on(loop: asyncio.AbstractEventLoop, function: Callable[[], Coroutine[None, None, None]]) -> None:
    await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(), loop))
