"""Ten years of the subscription example, judged by what the provider and the customer got."""

from datetime import timedelta

from bikesched import Bikesched, Job, current_step
from docs.examples import subscription as example
from docs.examples.subscription import PERIOD, PLAN_CHANGES, Subscription, collect, plan_at_renewal

DAY = timedelta(days=1)
MONTHS = 122


def before_receipts():
    bikesched = Bikesched()

    @bikesched.handler("subscription")
    async def subscription(job: Job[Subscription]):
        if await collect(job) and (plan := await plan_at_renewal(job)) != "cancelled":
            await job.restart(Subscription(customer=job.payload.customer, plan=plan))

    return bikesched


class World:
    def __init__(self):
        self.answers = {}  # by idempotency key
        self.charges = []  # (day, cents)
        self.mails = []
        self.declining = self.losing_answers = False

    async def charge(self, customer, cents) -> bool:
        if (key := current_step().key) not in self.answers:
            self.answers[key] = not self.declining
            if not self.declining:
                self.charges.append((round((await self.now() - self.began) / DAY), cents))
        if self.losing_answers:
            raise ConnectionResetError
        return self.answers[key]

    async def mail(self, customer, subject) -> None:
        self.mails.append(subject)


async def test_ten_years_with_dunning_a_plan_change_a_retry_and_a_deploy(bikesched_harness, monkeypatch):
    world, old = World(), before_receipts()
    monkeypatch.setattr(example, "charge", world.charge)
    monkeypatch.setattr(example, "mail", world.mail)
    harness = await bikesched_harness(old)
    world.now, world.began = harness.now, await harness.now()

    async def go_to(month, days=0):
        await harness.advance(world.began + month * PERIOD + days * DAY, timeout=100)

    handle = await old.schedule("subscription", Subscription(customer="customer"))
    await go_to(5, -1)
    world.declining = True
    await go_to(5, 5)
    world.declining = False

    await go_to(12, -1)
    world.losing_answers = True
    await go_to(12, 9)
    assert (await handle.info()).state == "failed"
    world.losing_answers = False
    await old.send(PLAN_CHANGES, "customer", "pro")  # while the job is failed
    assert await handle.retry()

    await go_to(26, 15)
    await harness.deploy(example.bikesched)
    await go_to(MONTHS - 1, 1)
    await old.send(PLAN_CHANGES, "customer", "cancelled")
    assert await handle.result(60) == "cancelled"

    assert len((await handle.info()).steps) < 5
    assert world.charges == [(30 * n + 10 * (n == 5), 900 if n <= 12 else 2900) for n in range(MONTHS)]
    assert world.mails == ["your card was declined"] * 2 + [f"your receipt for month {n}" for n in range(27, MONTHS)]
