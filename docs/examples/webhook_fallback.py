"""Waiting for a payment whose webhook may never come: the job polls, and a webhook wakes it early.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from datetime import timedelta
from uuid import uuid4

from bikesched import Bikesched, Embedded, Job, TypedEvent

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))

PAYMENT_CHANGED = TypedEvent("payment-changed", None)

provider: dict[str, str] = {}  # stands in for the payment provider: the outcome of each payment that has one


async def fetch_outcome(payment_id: str) -> str | None:
    return provider.get(payment_id)


@bikesched.handler("await-payment")
async def await_payment(job: Job[str]) -> str:
    return await job.poll(
        "outcome",
        fetch_outcome,
        job.payload,
        every=timedelta(minutes=1),
        max_every=timedelta(hours=1),
        timeout=timedelta(days=1),
        wake_on=(PAYMENT_CHANGED, job.payload),
    )


async def on_webhook(payment_id: str) -> None:
    """The event only triggers a check, so a repeated, late or forged webhook does no harm."""
    await bikesched.publish(PAYMENT_CHANGED, payment_id)


async def main() -> None:
    async with bikesched:
        payment_id = uuid4().hex
        handle = await bikesched.schedule(await_payment, payment_id)
        provider[payment_id] = "paid"
        await on_webhook(payment_id)
        print("the payment is", await handle.result())


if __name__ == "__main__":
    asyncio.run(main())
