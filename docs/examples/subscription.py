"""A subscription as one job that lives for years: monthly charges, dunning, plan changes and cancelling.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from datetime import datetime, timedelta
from itertools import count
from uuid import uuid4

from bikesched import Bikesched, Embedded, Job, TypedEvent, WaitTimeout, current_step

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))

PLAN_CHANGED = TypedEvent("plan-changed", str)
PRICES = {"basic": 900, "pro": 2900, "cancelled": 0}
PERIOD = timedelta(days=30)
DUNNING = [timedelta(days=3), timedelta(days=7)]  # the pauses before the second and the third try of a declined card


async def charge(customer: str, cents: int) -> bool:
    """A decline is a result. An outage raises, so the step is retried under the same idempotency key."""
    print(f"charging {cents} cents under the key {current_step().key}")
    return True


async def mail(customer: str, subject: str) -> None:
    print("mail:", subject)


async def collect(job: Job[str], month: int, cents: int) -> bool:
    for attempt, pause in enumerate([*DUNNING, None]):
        if await job.step(f"charge-{month}-{attempt}", charge, job.payload, cents):
            return True
        if pause is not None:
            await job.step(f"remind-{month}-{attempt}", mail, job.payload, "your card was declined")
            await job.sleep(f"grace-{month}-{attempt}", pause)
    return False


async def plan_at_renewal(job: Job[str], month: int, plan: str, renewal: datetime) -> str:
    for change in count():
        try:
            plan = await job.wait_for_event(f"change-{month}-{change}", PLAN_CHANGED, job.payload, timeout=renewal)
        except WaitTimeout:
            break
        if plan == "cancelled":
            break
    return plan


@bikesched.handler("subscription")
async def subscription(job: Job[str]) -> str:
    plan, month = "basic", 0
    while plan != "cancelled":
        if not await collect(job, month, PRICES[plan]):
            return "lapsed"
        # Receipts were added while subscriptions were running. Without `patched`, those would be held.
        if await job.patched("receipts"):
            await job.step(f"receipt-{month}", mail, job.payload, f"your receipt for month {month}")
        month += 1
        # Counted from the start, so that dunning or an outage does not shift the later months.
        plan = await plan_at_renewal(job, month, plan, job.created_at + month * PERIOD)
    return "cancelled"


async def main() -> None:
    async with bikesched:
        customer = uuid4().hex
        handle = await bikesched.schedule(subscription, customer)
        await bikesched.publish(PLAN_CHANGED, customer, "cancelled")
        print("the subscription is", await handle.result())


if __name__ == "__main__":
    asyncio.run(main())
