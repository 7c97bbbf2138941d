"""Jobs that a group, a unique key, a limit or a pause holds back."""

from typing import ClassVar

from bikesched import Job, Rate
from tests.upgrade.cases.base import HOUR, Case, node


class InAGroup(Case):
    options: ClassVar = {"group_concurrency": 1}
    later = ("end 1", "begin 2", "end 2", "begin 3", "end 3", "begin 4", "end 4")
    outcome = "end 1 by new"

    async def handler(self, job: Job[int]) -> str:
        await job.step(f"begin {job.payload}", self.do)
        await job.sleep("pause", HOUR)
        return await job.step(f"end {job.payload}", self.do)

    async def begin(self):
        for number in (1, 2, 3):
            await node.schedule(self.job, number, group="tenant")
        await self.reaches("waiting", "scheduled", "scheduled")

    async def resume(self):
        await node.schedule(self.job, 4, group="tenant")


class BehindAUniqueKey(Case):
    """A call after the upgrade joins the successor that 0.1 made."""

    later = ("end 1", "begin 3", "end 3")
    outcome = "end 1 by new"
    handler = InAGroup.handler

    async def begin(self):
        await node.schedule(self.job, 1, unique_key="document")
        await self.reaches("waiting")
        assert (await node.schedule(self.job, 2, unique_key="document")).created

    async def resume(self):
        assert not (await node.schedule(self.job, 3, unique_key="document")).created


class Debounced(Case):
    later = ("version 2",)
    outcome = "version 2 by new"

    async def handler(self, job: Job[int]) -> str:
        return await self.do(f"version {job.payload}")

    async def begin(self):
        await node.schedule(self.job, 1, unique_key="document", debounce=HOUR)

    async def resume(self):
        await node.schedule(self.job, 2, unique_key="document", debounce=HOUR)


class UnderARate(Case):
    """The starts that 0.1 counted still fill the window."""

    options: ClassVar = {"rate": Rate(2, per=HOUR)}
    later = ("run",)
    outcome = "run by old"

    async def begin(self):
        for _ in range(3):
            await node.schedule(self.job, group="tenant")
        await self.reaches("succeeded", "succeeded", "scheduled")


class UnderAGroupRate(UnderARate):
    options: ClassVar = {"group_rate": Rate(2, per=HOUR)}


class UnderConcurrency(Case):
    """The killed node's job holds the only place, and must not leak it."""

    options: ClassVar = {"concurrency": 1}
    at_once = ("run", "run")
    outcome = "run by new"

    async def handler(self, job: Job[None]) -> str:
        return await self.hang_if_old("run")

    async def begin(self):
        await node.schedule_many(self.job, [None, None])
        await self.has_called("run")


class InAPausedQueue(Case):
    later = ("run",)
    outcome = "run by new"

    async def begin(self):
        await node.queue(self.name).pause()
        await node.schedule(self.job, queue=self.name)

    async def resume(self):
        await node.queue(self.name).resume()


class PausedForAnHour(Case):
    later = ("run",)
    outcome = "run by new"

    async def begin(self):
        await node.queue(self.name).pause(until=HOUR)
        await node.schedule(self.job, queue=self.name)


class PastItsStartDeadline(Case):
    outcome = "cancelled"

    async def begin(self):
        await node.queue(self.name).pause(until=2 * HOUR)
        await node.schedule(self.job, queue=self.name, start_within=HOUR)
