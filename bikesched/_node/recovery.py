"""Taking back the jobs of dead nodes, and this node's own claims whose answers were lost."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from uuid import UUID

from bikesched._base.errors import DatabaseUnavailable
from bikesched._node.dispatch import Dispatcher
from bikesched._node.heartbeat import Heartbeat
from bikesched._node.service import Service
from bikesched._store.dispatch import Outcomes, exchange
from bikesched._store.pool import LONGEST_PAUSE, Pool

logger = logging.getLogger("bikesched")

INTERVAL = 30.0
# After an outage every node looks dead. This long lets the others reconnect, and keep the work that they have done.
BENEFIT_OF_DOUBT = 1.0
# If the job has failed, the run that was lost may have been the one for its failure handler.
RELEASED = {"kind": "released", "unstarted": True, "has_failure_handler": True}


class Recovery(Service):
    def __init__(
        self, pool: Pool, node_id: UUID, heartbeat: Heartbeat, dispatcher: Dispatcher, after_write: Callable[[], None]
    ) -> None:
        super().__init__()
        self._pool = pool
        self._node_id = node_id
        self._heartbeat = heartbeat
        self._dispatcher = dispatcher
        self._after_write = after_write
        self._next_death: asyncio.TimerHandle | None = None
        self._doubts = 0

    def expect_death(self, seconds: float | None) -> None:
        """Each heartbeat puts this off again, unless some node has stopped beating."""
        if self._next_death is not None:
            self._next_death.cancel()
        if seconds is not None:
            self._next_death = self._loop.call_later(max(seconds, 0) + 0.02, self.wake)

    def doubt(self) -> None:
        """A claim got no answer. It may still be on its way to the database, so look several times."""
        self._doubts = 5
        self.wake()

    async def work(self) -> float | None:
        steady_for = time.monotonic() - self._heartbeat.steady_since
        if steady_for < BENEFIT_OF_DOUBT or not self._heartbeat.lease_holds():
            return LONGEST_PAUSE / 2
        try:  # one try: a repeat would run the moment that the database is back
            [[recovered, next_in, *own]] = await self._pool.run(lambda s: s.call("recover", self._node_id), 0)
        except DatabaseUnavailable:
            return LONGEST_PAUSE
        self.expect_death(next_in)
        if recovered:
            logger.warning("took back %d running jobs from dead nodes", recovered)
            self._after_write()
        await self._hand_back_strays(list(zip(*own, strict=True)) if own[0] else [])
        self._doubts = max(self._doubts - 1, 0)
        return INTERVAL / 2 ** (self._doubts + 1) if self._doubts else INTERVAL

    async def _hand_back_strays(self, running: list[tuple[UUID, int, str]]) -> None:
        if running and self._dispatcher.exchanges:  # their answers may be about to bring these very jobs
            await asyncio.wait(self._dispatcher.exchanges)
        held = {(run.id, run.number) for run in self._dispatcher.runs.values()}
        # Most of them have simply finished since, and the fence makes this a no-op for those.
        if strays := [(job_id, run, name) for job_id, run, name in running if (job_id, run) not in held]:
            released = [{"id": str(job_id), "run": run, **RELEASED} for job_id, run, _ in strays]
            outcomes = Outcomes({name for _, _, name in strays}, others=released)
            await self._pool.run(lambda session: exchange(session, self._node_id, None, outcomes, None))
            self._after_write()
