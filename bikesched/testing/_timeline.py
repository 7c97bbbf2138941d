"""Moving one database's clock, and waiting for its nodes to catch up."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from typing import ClassVar

from bikesched import Bikesched, UsageError
from bikesched.testing._clock import Clock, Outlook
from bikesched.testing._errors import NotSettled
from bikesched.testing._seam import Nodes, schema_of

FIRST_PAUSE, LONGEST_PAUSE = 0.001, 0.02
GLANCE = 0.05  # between looks at whether anybody waits for a result, and between reminders to the nodes


class Timeline:
    _open: ClassVar[dict[tuple[str, str | None], Timeline]] = {}

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._nodes = Nodes()
        self._moving = asyncio.Lock()
        self._companion = asyncio.create_task(self._keep_waiters_company())

    @classmethod
    @asynccontextmanager
    async def joined(cls, bikesched: Bikesched, dsn: str, start_at: datetime | None) -> AsyncIterator[Timeline]:
        """The first instance on a database stops its clock, and the last to leave restores it."""
        key = dsn, schema_of(bikesched)
        if (timeline := cls._open.get(key)) is None:
            timeline = cls._open[key] = cls(await Clock.stop(bikesched, dsn))
        if timeline._companion.get_loop() is not asyncio.get_running_loop():
            raise UsageError("harnesses on one database must all be blocking, or all be on one event loop")
        timeline._nodes.append(bikesched)
        try:
            if start_at is not None:
                await timeline._clock.set(start_at)
            yield timeline
        finally:
            timeline._nodes.remove(bikesched)
            if not timeline._nodes:
                del cls._open[key]
                await timeline._close()

    async def now(self) -> datetime:
        return (await self._clock.outlook(self._nodes)).now

    async def advance(self, by: timedelta, patience: float) -> None:
        """Only the leaps count towards `by`. The microseconds that readings add push later deadlines back by as much,
        so a sleep of one day and then one of two are both over after three."""
        async with self._moving:
            outlook = await self._settle(patience)
            while by > timedelta(0):
                leap = by if outlook.next_deadline is None else min(by, outlook.next_deadline - outlook.now)
                by -= leap
                await self._clock.set(outlook.now + leap)
                outlook = await self._settle(patience)

    async def _settle(self, patience: float) -> Outlook:
        started = reminded = time.monotonic()
        self._nodes.wake()
        while True:
            waited = time.monotonic() - started
            await asyncio.sleep(min(FIRST_PAUSE + waited / 20, LONGEST_PAUSE))
            if not self._nodes.working:
                outlook = await self._clock.outlook(self._nodes)
                if outlook.settled and not self._nodes.working:
                    return outlook
                if time.monotonic() - reminded > GLANCE:
                    reminded = time.monotonic()
                    self._nodes.wake()
            if waited > patience:
                jobs = await self._clock.unsettled(self._nodes) or ["jobs keep coming, or a transaction holds a lock"]
                raise NotSettled("\n  ".join([f"jobs are still running or due after {patience:g} s:", *jobs]))

    async def _keep_waiters_company(self) -> None:
        """While the test awaits a result, a deadline comes once the test has really waited that long."""
        waited = timedelta(0)
        while True:
            before, was_awaited = time.monotonic(), self._nodes.awaited
            await asyncio.sleep(GLANCE)
            if self._moving.locked() or not (was_awaited and self._nodes.awaited):
                waited = timedelta(0)
                continue
            async with self._moving:
                outlook = await self._clock.outlook(self._nodes)
                waited += timedelta(seconds=time.monotonic() - before)
                if outlook.next_deadline and timedelta(0) < (leap := outlook.next_deadline - outlook.now) <= waited:
                    waited -= leap
                    await self._clock.set(outlook.next_deadline)
                    self._nodes.wake()

    async def _close(self) -> None:
        if self._companion.get_loop() is asyncio.get_running_loop():
            self._companion.cancel()
            await asyncio.gather(self._companion, return_exceptions=True)
        await self._clock.restore()
