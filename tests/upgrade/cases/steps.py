"""Steps, waits and branches."""

import asyncio
from contextlib import suppress

from bikesched import Job, StepFailed, WaitTimeout, current_step
from tests.upgrade import ledger
from tests.upgrade.cases.base import HOUR, HOURLY, Case, node


class StepCutShort(Case):
    at_once = ("charge", "ship")
    outcome = ("reserve by old", "charge by new", "ship by new")

    async def handler(self, job: Job[None]) -> tuple[str, ...]:
        reserved = await job.step("reserve", self.do)
        return reserved, await job.step("charge", self.hang_if_old), await job.step("ship", self.do)

    async def begin(self):
        await node.schedule(self.job)
        await self.has_called("charge")


class BetweenStepAttempts(Case):
    later = ("charge",)
    outcome = "charge by new, attempt 2"

    async def charge(self) -> str:
        return f"{await self.raise_if_old()}, attempt {current_step().attempt}"

    async def handler(self, job: Job[None]) -> str:
        await job.step("reserve", self.do)
        return await job.step("charge", self.charge, retry=HOURLY)


class Sleeping(Case):
    """Before its sleep, it has recorded every other kind of step. None of those may run again."""

    later = ("after",)
    outcome = ("before by old", "commit by old", "fallback by old")

    async def commit(self, connection) -> str:
        return await self.do()

    async def fall_back(self, error) -> str:
        return await self.do("fallback")

    async def handler(self, job: Job[None]) -> tuple[str, ...]:
        before = await job.step("before", self.do)
        committed = await job.transaction("commit", self.commit)
        fallen_back = await job.step("primary", self.refuse_if_old, fallback=self.fall_back)
        with suppress(StepFailed):
            await job.step("optional", self.refuse_if_old)
            await job.step("only-if-optional-worked", self.do)
        await job.publish("announce", "announced", self.name)
        await job.step(f"at {await job.now('clock')}", self.do, "stamp")
        await job.sleep("pause", HOUR)
        await job.step("after", self.do)
        return before, committed, fallen_back

    async def check(self):
        await super().check()
        assert len((await node.admin.events(name="announced")).items) == 1


class WaitingForEvent(Case):
    """A second wait on one key takes neither the first wait's event nor a repeat of it."""

    outcome = ("first", "second")

    async def handler(self, job: Job[None]) -> tuple[str, ...]:
        return await job.wait_for_event("one", "said", self.name), await job.wait_for_event("two", "said", self.name)

    async def begin(self):
        await node.schedule(self.job)
        await node.publish("said", self.name, "first", idempotency_key="event-1")
        await self.until_first(lambda info: info.state == "waiting" and len(info.steps) == 2)

    async def resume(self):
        await node.publish("said", self.name, "repeat", idempotency_key="event-1")
        await node.publish("said", self.name, "second")


class PublishedWhileDown(Case):
    at_once = ("rejected: too late",)
    outcome = "rejected: too late by new"

    async def handler(self, job: Job[None]) -> str:
        label, payload = await job.wait_for_any(
            "answer", {"approved": ("yes", self.name), "rejected": ("no", self.name)}
        )
        return await self.do(f"{label}: {payload}")

    async def while_down(self):
        await node.publish("no", self.name, "too late")


class TimingOut(Case):
    """The first timeout is recorded, so the event that came after it changes nothing."""

    later = ("escalate",)
    outcome = "escalate by new"

    async def handler(self, job: Job[None]) -> str:
        for name, timeout in (("answer", 0.01), ("second-answer", HOUR)):
            with suppress(WaitTimeout):
                return await job.wait_for_event(name, name, self.name, timeout=timeout)
        return await job.step("escalate", self.do)

    async def begin(self):
        await node.schedule(self.job)
        await self.until_first(lambda info: info.state == "waiting" and len(info.steps) == 2)
        await node.publish("answer", self.name, "late")


class Polling(Case):
    later = ("status",)
    outcome = "status by new"

    async def look(self) -> str | None:
        status = await self.do()
        return status if ledger.RELEASE == "new" else None

    async def handler(self, job: Job[None]) -> str:
        return await job.poll("status", self.look, every=HOUR)


class PollingUntilWoken(Case):
    later = ("status",)
    outcome = "status by new"
    look = Polling.look

    async def handler(self, job: Job[None]) -> str:
        return await job.poll("status", self.look, every=10_000 * HOUR, wake_on=("moved", self.name))

    async def resume(self):
        await node.publish("moved", self.name)


class Branches(Case):
    """One branch has ended, one was cut short in its second step, one sleeps and one waits for an event."""

    at_once = ("cut-2",)
    later = ("woken", "slept")
    outcome = ("ended by old", "cut-2 by new", "slept by new", "woken by new")

    async def handler(self, job: Job[None]) -> tuple[str, ...]:
        async def cut():
            await job.step("cut-1", self.do)
            return await job.step("cut-2", self.hang_if_old)

        async def sleep():
            await job.sleep("pause", HOUR)
            return await job.step("slept", self.do)

        async def wait():
            await job.wait_for_event("signal", "signal", self.name)
            return await job.step("woken", self.do)

        return tuple(await asyncio.gather(job.step("ended", self.do), cut(), sleep(), wait()))

    async def begin(self):
        await node.schedule(self.job)
        await self.has_called("cut-2")
        await self.until_first(lambda info: any(step.name == "ended" and step.ended_at for step in info.steps))

    async def resume(self):
        await node.publish("signal", self.name)


class CompletionOrder(Case):
    """The branches ended in the reverse of the order in which they began, and a replay must see that again."""

    outcome = ("c", "b", "a")

    async def handler(self, job: Job[None]) -> tuple[str, ...]:
        order = []

        async def branch(name):
            await job.wait_for_event(name, "go", name)
            order.append(name)
            await job.step(f"place-{len(order)}-{name}", self.do)

        await asyncio.gather(*map(branch, "abc"))
        await job.sleep("pause", HOUR)
        return tuple(order)

    async def begin(self):
        await super().begin()
        for place, name in enumerate("cba", 1):
            await node.publish("go", name)
            await self.has_called(f"place-{place}-{name}")
        await self.until_first(lambda info: info.state == "waiting" and len(info.steps) == 7)
