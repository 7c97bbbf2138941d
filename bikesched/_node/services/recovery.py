"""Taking back the jobs of dead nodes, and this node's own claims whose answers were lost."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable
from uuid import UUID

from bikesched._base.backoff import Backoff
from bikesched._base.errors import DatabaseUnavailable
from bikesched._node.dispatch.dispatcher import Dispatcher
from bikesched._node.lease import Lease
from bikesched._node.peers import Peers
from bikesched._node.services.service import READS_PER_SECOND, Service
from bikesched._store.dispatch import release_unstarted
from bikesched._store.nodes import Peer, RunningJob, locks_left_behind, recover, recover_jobs
from bikesched._store.pool import LONGEST_PAUSE, Pool

logger = logging.getLogger("bikesched")

INTERVAL = 30.0
# After an outage every node looks dead. Waiting this long lets the others reconnect and keep their jobs.
RECONNECT_GRACE = 1.0


class Recovery(Service):
    purpose = "take back the jobs of dead nodes"

    def __init__(
        self, pool: Pool, node_id: UUID, lease: Lease, dispatcher: Dispatcher, after_write: Callable[[], None]
    ) -> None:
        super().__init__()
        self._pool = pool
        self._node_id = node_id
        self._lease = lease
        self._dispatcher = dispatcher
        self._after_write = after_write
        self._peers = Peers()
        self._next_death: asyncio.TimerHandle | None = None
        self._next_round = 0.0  # on the monotonic clock. Until then, only the locked jobs are tried again
        self._locked: list[UUID] = []
        self._rechecks: Backoff | None = None
        self._reported: list[str] = []

    def observe(self, peers: list[Peer], at: float) -> None:
        """Recover when the first of these heartbeats is too old. `at` is when the database reported them."""
        if self._peers.observe(peers, at):  # the node that has gone may have left jobs that were locked
            self._start_round()
        self._watch()

    def _watch(self) -> None:
        self.stop_watching()
        if (deadline := self._peers.next_deadline()) < math.inf:
            self._next_death = self._loop.call_later(max(deadline - time.monotonic(), 0) + 0.02, self._start_round)

    def stop_watching(self) -> None:
        if self._next_death is not None:
            self._next_death.cancel()

    def look_for_lost_claims(self) -> None:
        """A claim got no answer. It may still be on its way to the database, so look several times."""
        self._rechecks = Backoff(INTERVAL / 32, INTERVAL)
        self._start_round()

    def _start_round(self) -> None:
        self._next_round = 0
        self.wake()

    async def work(self) -> float | None:
        steady_for = time.monotonic() - self._lease.steady_since
        if steady_for < RECONNECT_GRACE or not self._lease.holds():
            return LONGEST_PAUSE / 2
        try:  # only once: a retry would run as soon as the database is back, with no grace for other nodes
            await (self._round() if time.monotonic() >= self._next_round else self._retry_locked())
        except DatabaseUnavailable:  # the heartbeat reports an outage
            return LONGEST_PAUSE
        return self.pause(blocked=bool(self._locked)) or self._next_round - time.monotonic()

    async def _round(self) -> None:
        """Look at all running jobs. That is costly while vacuum is held back, since it reads all that ran since."""
        silent, self._next_round = self._peers.silent(time.monotonic()), math.inf
        try:
            found = await self._pool.run(lambda session: recover(session, self._node_id, silent), deadline=0)
            self._took_back(found.count, found.locked)
            self._peers.observe(found.peers, time.monotonic())
            self._watch()
            await self._release_lost_claims(found.own_jobs)
            await self._report_locks_left_behind()
        except BaseException:
            self._next_round = 0
            raise
        if self._rechecks is None or (rest := self._rechecks.next()) >= INTERVAL:
            rest = max(INTERVAL, found.reads / READS_PER_SECOND)
        self._next_round = min(self._next_round, time.monotonic() + rest)

    async def _retry_locked(self) -> None:
        if self._locked:
            self._took_back(*await self._pool.run(lambda session: recover_jobs(session, self._locked), deadline=0))

    def _took_back(self, count: int, locked: list[UUID]) -> None:
        self._locked = locked
        if count:
            logger.warning("took back %d running jobs from dead nodes", count)
            self._after_write()

    async def _report_locks_left_behind(self) -> None:
        before, self._reported = self._reported, await self._pool.run(locks_left_behind)
        for problem in self._reported:
            if problem not in before:
                logger.error("%s", problem)

    async def _release_lost_claims(self, own_jobs: list[RunningJob]) -> None:
        if own_jobs and self._dispatcher.in_flight:  # the answers to these may be about to bring the same jobs
            await asyncio.wait(self._dispatcher.in_flight)
        known = {(run.id, run.number) for run in self._dispatcher.runs.values()}
        # Most unknown jobs have simply finished since they were read. Releasing those changes nothing.
        if unknown := [job for job in own_jobs if (job.id, job.run) not in known]:
            await self._pool.run(lambda session: release_unstarted(session, self._node_id, unknown))
            self._after_write()
