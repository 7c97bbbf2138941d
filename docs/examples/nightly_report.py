"""A report for each customer at 02:00 in the customer's own zone, whatever its clocks do in spring and autumn.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from datetime import timedelta
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from bikesched import Bikesched, Daily, Embedded, Job

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))


class Customer(BaseModel):
    id: int
    zone: str


@bikesched.handler("nightly-report")
async def nightly_report(job: Job[Customer]) -> None:
    # The day comes from when it was due, so a report that runs late is still about the right one.
    due_at = job.occurrence.due_at if job.occurrence else job.created_at
    yesterday = due_at.astimezone(ZoneInfo(job.payload.zone)).date() - timedelta(days=1)
    print(f"report on {yesterday} for customer {job.payload.id}")


async def subscribe(customer: Customer) -> None:
    """Call it again when the customer moves: the same id replaces the recurrence."""
    recurring = bikesched.recurring(f"report-{customer.id}")
    await recurring.set(nightly_report, Daily("02:00", tz=customer.zone), customer, missed="all")


async def unsubscribe(customer: Customer) -> None:
    await bikesched.recurring(f"report-{customer.id}").delete()


async def main() -> None:
    async with bikesched:
        for customer in (Customer(id=1, zone="Europe/Berlin"), Customer(id=2, zone="Asia/Tokyo")):
            await subscribe(customer)
            if info := await bikesched.recurring(f"report-{customer.id}").info():
                print(f"the next report for {customer.zone} is due at {info.next_at}")
            await unsubscribe(customer)


if __name__ == "__main__":
    asyncio.run(main())
