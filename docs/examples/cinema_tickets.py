"""A cinema's ticket order, handled by an object that is given its dependencies.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from datetime import timedelta
from functools import partial
from uuid import uuid4

from pydantic import BaseModel

from bikesched import Bikesched, Embedded, Job, PermanentError, TypedEvent, TypedJob

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))


class Order(BaseModel):
    id: str
    seats: list[str]


ORDER_TICKETS = TypedJob("order-tickets", Order, list[str])
PAID = TypedEvent("tickets-paid", None)


class BoxOffice:
    """Stands in for the cinema's own system. A step may run twice, so each call is safe to repeat."""

    def __init__(self) -> None:
        self.holders: dict[str, str] = {}

    async def reserve(self, order: Order) -> list[str]:
        if taken := [seat for seat in order.seats if self.holders.get(seat, order.id) != order.id]:
            raise PermanentError(f"already taken: {', '.join(taken)}")
        self.holders |= dict.fromkeys(order.seats, order.id)
        return order.seats

    async def release(self, order_id: str, seats: list[str]) -> None:
        self.holders = {seat: by for seat, by in self.holders.items() if not (seat in seats and by == order_id)}

    async def issue(self, seats: list[str]) -> list[str]:
        return [f"ticket for {seat}" for seat in seats]


class OrderTickets:
    """One instance serves all jobs, so it keeps what they share and nothing of any one job."""

    def __init__(self, box_office: BoxOffice, time_to_pay: timedelta) -> None:
        self.box_office = box_office
        self.time_to_pay = time_to_pay

    async def __call__(self, job: Job[Order]) -> list[str]:
        order, office = job.payload, self.box_office
        seats = await job.step("reserve", office.reserve, order, compensate=partial(office.release, order.id))
        await job.wait_for_event("payment", PAID, order.id, timeout=self.time_to_pay)
        return await job.step("issue", office.issue, seats)


box_office = BoxOffice()
bikesched.handler(ORDER_TICKETS)(OrderTickets(box_office, time_to_pay=timedelta(minutes=10)))


async def main() -> None:
    async with bikesched:
        order = Order(id=uuid4().hex, seats=["F7", "F8"])
        handle = await bikesched.schedule(ORDER_TICKETS, order, idempotency_key=order.id)
        await bikesched.publish(PAID, order.id)
        print(await handle.result())


if __name__ == "__main__":
    asyncio.run(main())
