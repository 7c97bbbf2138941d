"""Compensations, failure handlers and retries by hand."""

from bikesched import ErrorInfo, Job, PermanentError
from tests.upgrade.cases.base import HOUR, HOURLY, Case, node


async def sold_out() -> None:
    raise PermanentError("sold out")


class HalfUndone(Case):
    at_once = ("undo hotel", "undo flight by old")
    outcome = "failed"

    async def handler(self, job: Job[None]) -> None:
        async def undo_hotel(result: str) -> None:
            await self.hang_if_old("undo hotel")

        await job.step("flight", self.do, compensate=self.undo)
        await job.step("hotel", self.do, compensate=undo_hotel)
        await job.step("car", self.do, compensate=self.undo)
        await job.step("show", sold_out)

    async def begin(self):
        await node.schedule(self.job)
        await self.has_called("undo hotel")


class BetweenCompensationAttempts(Case):
    later = ("undo hotel", "undo flight by old")
    outcome = "failed"

    async def handler(self, job: Job[None]) -> None:
        async def undo_hotel(result: str) -> None:
            await self.raise_if_old("undo hotel")

        await job.step("flight", self.do, compensate=self.undo)
        await job.step("hotel", self.do, compensate=undo_hotel, retry=HOURLY)
        await job.step("show", sold_out)

    async def begin(self):
        await node.schedule(self.job)
        await self.has_called("undo hotel")
        await self.reaches("waiting")


class CompensableStepCutShort(Case):
    at_once = ("hotel",)
    outcome = "hotel by new"

    async def handler(self, job: Job[None]) -> str:
        await job.step("flight", self.do, compensate=self.undo)
        return await job.step("hotel", self.hang_if_old, compensate=self.undo)

    async def begin(self):
        await node.schedule(self.job)
        await self.has_called("hotel")


class CutShortThenCancelled(CompensableStepCutShort):
    """The step may have had its effect, so it is finished under its key and then undone."""

    at_once = ("hotel", "undo hotel by new", "undo flight by old")
    outcome = "cancelled"

    async def while_down(self):
        assert await (await self.first()).cancel("the trip is off")


class CancelledAfterTheUpgrade(Case):
    later = ("undo car by old", "undo hotel by old")
    outcome = "cancelled"

    async def handler(self, job: Job[None]) -> None:
        await job.step("flight", self.do, compensate=self.undo)
        await job.drop_compensations("flown")
        await job.step("hotel", self.do, compensate=self.undo)
        await job.step("car", self.do, compensate=self.undo)
        await job.wait_for_event("payment", "paid", self.name)

    async def resume(self):
        assert await (await self.first()).cancel()


class UndoneThenRetried(Case):
    later = ("flight", "hotel")
    new_keys = ("flight",)
    any_keys = ("hotel",)
    outcome = ("quote by old", "flight by new", "hotel by new")

    async def handler(self, job: Job[None]) -> tuple[str, ...]:
        quote = await job.step("quote", self.do)
        flight = await job.step("flight", self.do, compensate=self.undo)
        return quote, flight, await job.step("hotel", self.refuse_if_old)

    async def begin(self):
        await node.schedule(self.job)
        await self.reaches("failed")

    async def resume(self):
        assert await (await self.first()).retry()


class RetriedBeforeTheUpgrade(Case):
    """0.1 gave the undone step a second key, and was killed while it ran under that one."""

    at_once = ("flight",)
    later = ("undo flight by new",)
    outcome = "cancelled"

    async def book(self) -> str:
        return await (self.hang_if_old() if self.calls("old") else self.do())

    async def handler(self, job: Job[None]) -> None:
        await job.step("flight", self.book, compensate=self.undo)
        await job.wait_for_event("payment", "paid", self.name)

    async def begin(self):
        await super().begin()
        handle = await self.first()
        assert await handle.cancel()
        await self.reaches("cancelled")
        assert await handle.retry()
        await self.has_called("flight", times=2)

    async def resume(self):
        assert await (await self.first()).cancel()


class CompensationFailed(Case):
    later = any_keys = ("undo hotel",)
    outcome = "failed"

    async def handler(self, job: Job[None]) -> None:
        async def undo_hotel(result: str) -> None:
            await self.refuse_if_old("undo hotel")

        await job.step("flight", self.do, compensate=self.undo)
        await job.step("hotel", self.do, compensate=undo_hotel)
        await job.step("show", sold_out)

    async def begin(self):
        await node.schedule(self.job)
        await self.reaches("compensation_failed")

    async def resume(self):
        assert await (await self.first()).retry()


class InFailureHandler(Case):
    at_once = ("refund",)
    later = ("apologise for StepFailed",)
    outcome = "failed"

    def __init__(self):
        super().__init__()
        node.on_failure(self.job)(self.on_failure)

    async def handler(self, job: Job[None]) -> None:
        await job.step("flight", self.do, compensate=self.undo)
        await job.step("show", sold_out)

    async def on_failure(self, job: Job[None], error: ErrorInfo) -> None:
        await job.step("report", self.do, "report")
        await job.step("refund", self.hang_if_old, "refund")
        await job.sleep("pause", HOUR)
        await job.step("apologise", self.do, f"apologise for {error.type}")

    async def begin(self):
        await node.schedule(self.job)
        await self.has_called("refund")
