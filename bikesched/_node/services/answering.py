"""The base class of the services that callers wait on."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from bikesched._base.errors import BikeschedError
from bikesched._node.services.service import Service

# Seconds allowed for one query, so that a job that has ended gives its result even with timeout=0, or at stop().
QUERY_TIMEOUT = 2.0


class AnsweringService(Service):
    """It runs on every node. When that stops, it reads once more, for the jobs that have finished meanwhile."""

    def check_all(self) -> None:
        """Have the next round of work read for every caller."""
        raise NotImplementedError

    def close(self) -> None:
        """Give an error to the callers who still wait, and to any who come later."""
        raise NotImplementedError

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        task = self._loop.create_task(self.run(), name=f"bikesched {type(self).__name__}")
        try:
            yield
            task.cancel()
            self.check_all()
            with suppress(TimeoutError, BikeschedError):
                async with asyncio.timeout(QUERY_TIMEOUT):
                    await self.work()
        finally:
            task.cancel()
            self.close()
            await asyncio.wait([task])
