"""Storing large outcomes one at a time, in statements of their own, so that small ones never wait for them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from bikesched._base.retries import Retries
from bikesched._base.tasks import spawn
from bikesched._run.node_context import NodeContext
from bikesched._run.run import Run
from bikesched._store.batcher import MAX_WEIGHT
from bikesched._store.dispatch import Answer
from bikesched._store.session import Session

LARGE_OUTCOME = 2**20  # bytes
MAX_UNTRIED = 2 * MAX_WEIGHT  # a node claims nothing while more than this waits for its first try
MAX_UNSTORED = 256 * 2**20  # or while more than this waits in all


class LargeOutcomes:
    """`send` makes one try at storing an outcome. `on_answer` is also told whether an earlier try has failed."""

    def __init__(
        self,
        context: NodeContext,
        send: Callable[[Run, Session], Awaitable[Answer]],
        on_answer: Callable[[Run, Answer, bool], None],
        on_room: Callable[[], None],
    ) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._context = context
        self._send = send
        self._on_answer = on_answer
        self._on_room = on_room
        self._sending = asyncio.Lock()
        self._untried = 0
        self._unstored = 0

    @property
    def piled_up(self) -> bool:
        return self._untried > MAX_UNTRIED or self._unstored > MAX_UNSTORED

    def add(self, run: Run, size: int) -> None:
        self._untried += size
        self._unstored += size
        self.tasks.add(task := spawn(self._store(run, size), self._context.variables.copy()))
        task.add_done_callback(self.tasks.discard)

    async def _store(self, run: Run, size: int) -> None:
        pool, resent = self._context.database.for_large_values, False
        what = f"store the outcome of job {run.id} ({run.handler.job.name}), which has {size / 2**20:.1f} MB"
        with Retries(pool.failing, what, 0.1, 10) as retries:
            while True:
                try:
                    async with self._sending:
                        answer = await pool.run(partial(self._send, run), 0)
                    break
                except Exception as error:
                    if not resent:
                        resent, self._untried = True, self._untried - size
                        self._on_room()
                    await retries.wait_after(error)
        self._untried -= 0 if resent else size
        self._unstored -= size
        self._on_answer(run, answer, resent)
