"""A subscription as one job that lives for years: monthly charges, dunning, plan changes and cancelling.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from datetime import timedelta
from itertools import count
from uuid import uuid4

from pydantic import BaseModel

from bikesched import Bikesched, Embedded, Job, Mailbox, WaitTimeout, current_step

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))

PLAN_CHANGES = Mailbox("plan-changes", str)
PRICES = {"basic": 900, "pro": 2900, "cancelled": 0}
PERIOD = timedelta(days=30)
DUNNING = [timedelta(days=3), timedelta(days=7)]  # the pauses before the second and the third try of a declined card


class Subscription(BaseModel):
    customer: str
    plan: str = "basic"


async def charge(customer: str, cents: int) -> bool:
    """A decline is a result. An outage raises, so the step is retried under the same idempotency key."""
    print(f"charging {cents} cents under the key {current_step().key}")
    return True


async def mail(customer: str, subject: str) -> None:
    print("mail:", subject)


async def collect(job: Job[Subscription]) -> bool:
    customer, cents = job.payload.customer, PRICES[job.payload.plan]
    for attempt, pause in enumerate([*DUNNING, None]):
        if await job.step(f"charge-{attempt}", charge, customer, cents):
            return True
        if pause is not None:
            await job.step(f"remind-{attempt}", mail, customer, "your card was declined")
            await job.sleep(f"grace-{attempt}", pause)
    return False


async def plan_at_renewal(job: Job[Subscription]) -> str:
    # Counted from the start, so that dunning or an outage does not shift the later months.
    renewal, plan = job.created_at + (job.restarts + 1) * PERIOD, job.payload.plan
    for change in count():
        try:
            plan = await job.receive(f"change-{change}", PLAN_CHANGES, job.payload.customer, timeout=renewal)
        except WaitTimeout:
            break
        if plan == "cancelled":
            break
    return plan


@bikesched.handler("subscription")
async def subscription(job: Job[Subscription]) -> str:
    """One month. The restart begins the next with no steps, so the job stays small however long it lives."""
    if not await collect(job):
        return "lapsed"
    # Receipts were added while subscriptions were running. Without `patched`, those would be held.
    if await job.patched("receipts"):
        await job.step("receipt", mail, job.payload.customer, f"your receipt for month {job.restarts}")
    if (plan := await plan_at_renewal(job)) != "cancelled":
        await job.restart(Subscription(customer=job.payload.customer, plan=plan))
    return "cancelled"


async def main() -> None:
    async with bikesched:
        customer = uuid4().hex
        handle = await bikesched.schedule(subscription, Subscription(customer=customer))
        await bikesched.send(PLAN_CHANGES, customer, "cancelled")
        print("the subscription is", await handle.result())


if __name__ == "__main__":
    asyncio.run(main())
