"""Parents that wait for children. One handler serves both: the parent is the job with no payload."""

from bikesched import Job
from tests.upgrade.cases.base import HOUR, Case, node


class WaitingForChildren(Case):
    """One child has ended, one was spawned and sleeps, and one was called and cut short."""

    at_once = ("called",)
    later = ("spawned",)
    outcome = "ended by old, called by new, spawned by new"

    async def handler(self, job: Job[str | None]) -> str:
        if job.payload is None:
            ended = await job.call("ended", self.job, "ended")
            spawned = await job.spawn("spawned", self.job, "spawned")
            return f"{ended}, {await job.call('called', self.job, 'called')}, {await spawned.result()}"
        if job.payload == "spawned":
            await job.sleep("pause", HOUR)
        return await job.step(job.payload, self.hang_if_old if job.payload == "called" else self.do)

    async def begin(self):
        await node.schedule(self.job, None)
        await self.has_called("called")
        await self.reaches("waiting", "succeeded", "waiting", "running")


class InAMap(Case):
    """Of five children, two at a time: one has ended, two sleep, and two have not started."""

    later = ("end 1", "begin 3", "end 2", "begin 4", "end 3", "end 4")
    outcome = "end 0 by old, end 1 by new, end 2 by new, end 3 by new, end 4 by new"

    async def handler(self, job: Job[int | None]) -> str:
        if job.payload is None:
            return ", ".join(await job.map("items", self.job, range(5), parallelism=2))
        await job.step(f"begin {job.payload}", self.do)
        if job.payload:
            await job.sleep("pause", job.payload * HOUR)
        return await job.step(f"end {job.payload}", self.do)

    async def begin(self):
        await node.schedule(self.job, None)
        await self.reaches("waiting", "succeeded", "waiting", "waiting", "scheduled", "scheduled")


class TreeBeingUndone(Case):
    at_once = ("undo child", "undo parent by old")
    outcome = "cancelled"

    async def undo_child(self, result: str) -> None:
        await self.hang_if_old("undo child")

    async def handler(self, job: Job[str | None]) -> None:
        if job.payload is None:
            await job.step("parent", self.do, compensate=self.undo)
            await job.call("call", self.job, "child")
        else:
            await job.step("child", self.do, compensate=self.undo_child)
            await job.sleep("pause", HOUR)

    async def begin(self):
        handle = await node.schedule(self.job, None)
        await self.reaches("waiting", "waiting")
        assert await handle.cancel()
        await self.has_called("undo child")
        await self.reaches("waiting", "running")
