"""Moving one database's clock, and waiting for its nodes to catch up."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import ClassVar

from bikesched import Bikesched, UsageError
from bikesched._app.internal import settings_of
from bikesched._store.dsn import parse_dsn
from bikesched._store.frozen_clock import FrozenClock
from bikesched.testing._errors import NotSettled
from bikesched.testing._fleet import Fleet

# While settling, the pause between checks grows with the time waited, so quick jobs are noticed at once.
FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.02
POLL_INTERVAL = 0.05  # Seconds between checks for awaited results, and between repeated wake-ups of the nodes.


@dataclass(frozen=True, slots=True)
class _Status:
    now: datetime
    settled: bool
    next_deadline: datetime | None


class Timeline:
    """The frozen clock of one database and schema, shared by all the harnesses on it."""

    _open: ClassVar[dict[tuple[str, str | None], Timeline]] = {}

    def __init__(self, clock: FrozenClock) -> None:
        self._clock = clock
        self._fleet = Fleet()
        self._moving = asyncio.Lock()
        self._auto_advance = asyncio.create_task(self._advance_while_awaited())

    @classmethod
    @asynccontextmanager
    async def joined(cls, bikesched: Bikesched, dsn: str, start_at: datetime | None) -> AsyncIterator[Timeline]:
        """The first instance on a database stops its clock, and the last to leave restores it."""
        schema = settings_of(bikesched).schema
        key = dsn, schema
        if (timeline := cls._open.get(key)) is None:
            timeline = cls._open[key] = cls(await FrozenClock.freeze(parse_dsn(dsn), schema, bikesched.migrate))
        if timeline._auto_advance.get_loop() is not asyncio.get_running_loop():
            raise UsageError("harnesses on one database must all be blocking, or all be on one event loop")
        timeline._fleet.members.append(bikesched)
        try:
            if start_at is not None:
                await timeline._clock.set(start_at)
            yield timeline
        finally:
            timeline._fleet.members.remove(bikesched)
            if not timeline._fleet.members:
                del cls._open[key]
                await timeline._close()

    async def now(self) -> datetime:
        return (await self._status()).now

    async def advance(self, by: timedelta, timeout: float) -> None:
        """Move the clock in jumps, settling at each deadline on the way.

        Each reading of the clock adds a microsecond, which delays later deadlines by as much. Only the jumps count
        towards `by`, so that a sleep of one day and then one of two are both over after three.
        """
        async with self._moving:
            status = await self._settle(timeout)
            while by > timedelta(0):
                jump = by if status.next_deadline is None else min(by, status.next_deadline - status.now)
                by -= jump
                await self._clock.set(status.now + jump)
                status = await self._settle(timeout)

    async def _settle(self, timeout: float) -> _Status:
        started = last_woken = time.monotonic()
        self._fleet.wake()
        while True:
            waited = time.monotonic() - started
            await asyncio.sleep(min(FIRST_PAUSE + waited / 20, LONGEST_PAUSE))
            if not self._fleet.busy:
                status = await self._status()
                if status.settled and not self._fleet.busy:
                    return status
                if time.monotonic() - last_woken > POLL_INTERVAL:
                    last_woken = time.monotonic()
                    self._fleet.wake()
            if waited > timeout:
                jobs = await self._describe_unsettled() or ["jobs keep coming, or a transaction holds a lock"]
                raise NotSettled("\n  ".join([f"jobs are still running or due after {timeout:g} s:", *jobs]))

    async def _advance_while_awaited(self) -> None:
        """While the test awaits a result, move the clock to each deadline once that much real time has passed."""
        waited = timedelta(0)
        while True:
            before, was_awaited = time.monotonic(), self._fleet.awaits_pending_job
            await asyncio.sleep(POLL_INTERVAL)
            if self._moving.locked() or not (was_awaited and self._fleet.awaits_pending_job):
                waited = timedelta(0)
                continue
            async with self._moving:
                status = await self._status()
                waited += timedelta(seconds=time.monotonic() - before)
                if status.next_deadline and timedelta(0) < (jump := status.next_deadline - status.now) <= waited:
                    waited -= jump
                    await self._clock.set(status.next_deadline)
                    self._fleet.wake()

    async def _status(self) -> _Status:
        """Lanes that no node takes, or that stay blocked however long we wait, do not count as work."""
        workload = await self._clock.workload()
        deadlines = [
            workload.now + timedelta(seconds=delay)
            for lane, delay in workload.lane_delays
            if self._fleet.takes(lane) and math.isfinite(delay)
        ]
        deadline = min(filter(None, [workload.next_timer, *deadlines]), default=None)
        return _Status(workload.now, not workload.busy and (deadline is None or deadline > workload.now), deadline)

    async def _describe_unsettled(self) -> list[str]:
        jobs = await self._clock.unsettled_jobs(self._fleet.handler_names)
        return [f"job {job['id']} ({job['name']}) is {job['state']}, after {job['run']} starts" for job in jobs]

    async def _close(self) -> None:
        if self._auto_advance.get_loop() is asyncio.get_running_loop():
            self._auto_advance.cancel()
            await asyncio.gather(self._auto_advance, return_exceptions=True)
        await self._clock.restore()
