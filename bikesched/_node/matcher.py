"""Working off the inbox: events meet their waits, children their parents, and groups give their turns."""

from __future__ import annotations

from collections.abc import Callable

from bikesched._node.service import Service
from bikesched._store.pool import Pool


class Matcher(Service):
    def __init__(self, pool: Pool, after_write: Callable[[], None]) -> None:
        super().__init__()
        self._pool = pool
        self._after_write = after_write

    async def work(self) -> float | None:
        [[left]] = await self._pool.run(lambda session: session.call("process_inbox"))
        if left != "blocked":
            self._after_write()
        return 0 if left == "more" else self.pause(blocked=left == "blocked")
