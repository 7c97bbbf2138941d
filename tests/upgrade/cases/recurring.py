"""Recurrences. Each has had one occurrence on 0.1, and must then tick at the times that 0.1 planned."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import ClassVar

from bikesched import Cron, Daily, FixedDelay, FixedRate, Job, Recurrence, Weekly
from tests.upgrade import ledger
from tests.upgrade.cases.base import HOUR, Case, node


class AtAFixedRate(Case):
    rule = FixedRate(5 * HOUR)
    outcome = "occurrence 1"

    async def handler(self, job: Job[None]) -> str:
        await self.do(f"{job.occurrence.number} at {int(job.occurrence.due_at.timestamp())}")
        return f"occurrence {job.occurrence.number}"

    async def declare(self):
        # With first_at, no tick can fall within the seconds that the test takes.
        first_at = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
        await node.recurring(self.name).set(self.job, self.rule, first_at=first_at, limit=3)

    async def begin(self):
        await self.declare()
        assert await node.recurring(self.name).run_now()
        await self.reaches("succeeded")

    async def planned(self):
        return (await node.recurring(self.name).info()).upcoming

    async def while_down(self):
        times = [int(time.timestamp()) for time in await self.planned()]
        assert len(times) == 3
        (ledger.folder() / self.name).write_text(json.dumps(times))

    @property
    def later(self):
        times = json.loads((ledger.folder() / self.name).read_text())
        return tuple(f"{number} at {time}" for number, time in enumerate(times, 2))


class AfterAFixedDelay(AtAFixedRate):
    rule = FixedDelay(7 * HOUR)

    async def planned(self):
        [first] = await super().planned()  # on the harness's clock, an occurrence takes only microseconds
        return [first + timedelta(hours=hours) for hours in (0, 7, 14)]


class EveryDay(AtAFixedRate):
    rule = Daily("02:30", tz="America/New_York")


class EveryWeek(AtAFixedRate):
    rule = Weekly(["mon", "thu"], "09:30", tz="Asia/Tokyo")


class ByCron(AtAFixedRate):
    rule = Cron("15 3 * * MON-FRI", tz="Europe/Berlin")


@dataclass
class Shifts(Recurrence):
    length: timedelta
    skipped_hours: frozenset[int]

    def next_after(self, moment):
        moment += self.length
        return self.next_after(moment) if moment.hour in self.skipped_hours else moment


class ByARuleOfOnesOwn(AtAFixedRate):
    rule = Shifts(timedelta(hours=5), frozenset(range(12)))


class DeclaredOnTheHandler(AtAFixedRate):
    """The new release declares it again, which must not move its next time."""

    options: ClassVar = {"recurrence": FixedRate(9 * HOUR), "limit": 3}

    async def declare(self):
        pass


class PausedRecurrence(AtAFixedRate):
    later = ()

    async def while_down(self):
        assert await node.recurring(self.name).pause()


class WithALiveOccurrence(AtAFixedRate):
    """The occurrence that was cut short ends first, and the ticks go on after it."""

    at_once = ("work",)

    async def handler(self, job: Job[None]) -> str:
        if job.occurrence.number > 1:
            return await super().handler(job)
        await job.step("work", self.hang_if_old)
        return "occurrence 1"

    async def begin(self):
        await self.declare()
        assert await node.recurring(self.name).run_now()
        await self.has_called("work")
