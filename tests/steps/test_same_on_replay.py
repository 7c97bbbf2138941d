"""A handler sees the same in its first run as in every replay."""

from contextvars import ContextVar
from uuid import UUID, uuid4

from pydantic import BaseModel, Field

from bikesched import Job, TypedEvent
from tests.support.nodes import reaches

tenant = ContextVar("tenant", default="nobody")
locale = ContextVar("locale")


class Request(BaseModel):
    amount: int
    id: UUID = Field(default_factory=uuid4)


async def test_defaults_that_a_load_makes_up_stay_the_same(node, db):
    seen = []

    @node.handler("pay")
    async def pay(job: Job[Request]) -> None:
        approval = await job.wait_for_event("approval", TypedEvent("approved", Request), 1)
        seen.append((job.payload.id, approval.id))
        await job.sleep("pause", 0.05)
        await job.step("undo me", lambda: None, compensate=lambda _: seen.append((job.payload.id, approval.id)))
        await job.wait_for_event("never", "never", 1)

    await db.execute("""SELECT bikesched_publish('approved', '1', '{"amount": 1}')""")
    handle = node.job(await db.fetchval("""SELECT bikesched_schedule('pay', '{"amount": 1}')"""))
    async for info in handle.watch():
        if info.state == "waiting" and info.steps[-1].name == "never":
            break
    await handle.cancel()
    await reaches(handle, "cancelled")
    assert len(seen) >= 3 and len(set(seen)) == 1


async def test_a_complete_value_needs_no_record(node):
    @node.handler("pay")
    async def pay(job: Job[Request]) -> None: ...

    handle = await node.schedule(pay, Request(amount=1))
    await handle.result(20)
    assert (await handle.info()).steps == ()


async def test_a_step_leaves_no_context_variable_behind(node):
    seen = []

    async def log_in():
        tenant.set("acme")
        locale.set("de")

    @node.handler("work")
    async def work(job):
        locale.set("en")
        await job.step("log in", log_in)
        seen.append((tenant.get(), locale.get()))
        await job.sleep("pause", 0.05)

    await (await node.schedule(work)).result(20)
    assert set(seen) == {("nobody", "en")}
