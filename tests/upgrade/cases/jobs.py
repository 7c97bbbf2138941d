"""Plain jobs, and the values that they carry."""

from datetime import datetime
from decimal import Decimal
from typing import ClassVar
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from bikesched import Job, TypedEvent
from tests.upgrade import ledger
from tests.upgrade.cases.base import HOUR, HOURLY, Case, node


class Delayed(Case):
    later = ("run",)
    outcome = "run by new"

    async def begin(self):
        await node.schedule(self.job, delay=HOUR)


class ScheduledWhileDown(Case):
    at_once = ("due for acme", "delayed for acme")
    outcome = "due for acme by new"
    options: ClassVar = {"concurrency": 1}

    async def handler(self, job: Job[str]) -> str:
        return await self.do(f"{job.payload} for {job.metadata['tenant']}")

    async def begin(self):
        pass

    async def while_down(self):
        await node.schedule(self.job, "due", priority=5, reference="order-7", metadata={"tenant": "acme"})
        await node.schedule(self.job, "delayed", delay=0.1, metadata={"tenant": "acme"})


class Retrying(Case):
    options: ClassVar = {"retry": HOURLY}
    later = ("attempt 2",)
    outcome = "attempt 2 by new"

    async def handler(self, job: Job[None]) -> str:
        return await self.raise_if_old(f"attempt {job.attempt}")

    async def begin(self):
        await node.schedule(self.job)
        await self.until_first(lambda info: info.attempt == 2)


class Crashed(Case):
    at_once = ("attempt 1",)
    outcome = "attempt 1 by new"

    async def handler(self, job: Job[None]) -> str:
        await job.progress(1, 2, "half way")
        return await self.hang_if_old(f"attempt {job.attempt}")

    async def begin(self):
        await node.schedule(self.job)
        await self.has_called("attempt 1")
        await self.until_first(lambda info: info.progress)


class FailedThenRetried(Case):
    later = ("run",)
    outcome = "run by new"

    async def handler(self, job: Job[None]) -> str:
        return await self.refuse_if_old("run")

    async def begin(self):
        await node.schedule(self.job)
        await self.reaches("failed")

    async def resume(self):
        assert await (await self.first()).retry()


class Cancelled(Case):
    outcome = "cancelled"

    async def begin(self):
        assert await (await node.schedule(self.job, delay=HOUR)).cancel("not needed")


class IdempotencyKey(Case):
    outcome = "run by old"

    async def begin(self):
        await node.schedule(self.job, idempotency_key=UUID(int=7))
        await self.reaches("succeeded")

    async def resume(self):
        again = await node.schedule(self.job, idempotency_key=UUID(int=7))
        assert (again.id, again.created) == ((await self.first()).id, False)


class Line(BaseModel):
    price: Decimal
    size: tuple[int, int]


class Order(BaseModel):
    id: UUID
    lines: dict[int, Line]
    tags: set[str]
    placed_at: datetime
    weight: float
    note: str
    coupon: str | None = None


ORDER = Order(
    id=UUID(int=4711),
    lines={2: Line(price=Decimal("19.90"), size=(1, 2)), 1: Line(price=Decimal("0.10"), size=(2**70, 0))},
    tags={"gift", "fragile"},
    placed_at=datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),  # this time occurs twice
    weight=float("inf"),
    note="Grüße \x00 🚲",
)


class TypedValues(Case):
    """The order is stored as a payload, a step's result and two events, of which one is not yet taken."""

    ordered = TypedEvent("ordered", Order)
    outcome = (ORDER,) * 4

    async def load(self) -> Order:
        await self.do()
        return ORDER

    async def handler(self, job: Job[Order]) -> tuple[Order, ...]:
        loaded = await job.step("load", self.load)
        taken = await job.wait_for_event("taken", self.ordered, 1)
        await job.sleep("pause", HOUR)
        return job.payload, loaded, taken, await job.wait_for_event("stored", self.ordered, 2)

    async def begin(self):
        await node.schedule(self.job, ORDER)
        for key in (1, 2):
            await node.publish(self.ordered, key, ORDER)
        await self.until_first(lambda info: info.state == "waiting" and len(info.steps) == 3)

    async def check(self):
        await super().check()
        for order in await (await self.first()).result():  # what == does not compare
            assert (order.placed_at.tzinfo, order.placed_at.fold) == (ZoneInfo("Europe/Berlin"), 1)
            assert [str(line.price) for line in order.lines.values()] == ["19.90", "0.10"]
            assert "coupon" not in order.model_fields_set


class TypedResult(Case):
    outcome = ORDER

    async def handler(self, job: Job[None]) -> Order:
        await self.do("run")
        return ORDER

    async def begin(self):
        await node.schedule(self.job)
        await self.reaches("succeeded")


class Postponed(Case):
    later = ("attempt 1",)
    outcome = "attempt 1 by new"

    async def handler(self, job: Job[None]) -> str:
        result = await self.do(f"attempt {job.attempt}")
        if ledger.RELEASE == "old":
            await job.postpone(HOUR)
        return result

    async def begin(self):
        await node.schedule(self.job)
        await self.has_called("attempt 1")
        await self.reaches("scheduled")
