"""A taxi booking as a saga: hold the fare, find a driver, ride. If no driver accepts, all is undone in reverse.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from datetime import timedelta
from uuid import uuid4

from pydantic import BaseModel

from bikesched import Bikesched, Embedded, Job, TypedEvent

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))

DRIVER_ACCEPTED = TypedEvent("driver-accepted", str)  # the taxi's plate
RIDE_ENDED = TypedEvent("ride-ended", int)  # the fare in cents


class Trip(BaseModel):
    id: str
    destination: str


async def hold_fare(trip: Trip) -> str:
    print("fare held")
    return f"hold-{trip.id}"


async def release_fare(hold: str) -> None:
    print("fare released")


async def request_driver(trip: Trip) -> str:
    print(f"driver requested for {trip.destination}")
    return f"request-{trip.id}"


async def withdraw_request(request: str) -> None:
    print("request withdrawn")


async def charge(hold: str, cents: int) -> None:
    print(f"charged {cents} cents")


@bikesched.handler("book-taxi")
async def book_taxi(job: Job[Trip]) -> str:
    trip = job.payload
    hold = await job.step("hold-fare", hold_fare, trip, compensate=release_fare)
    await job.step("request-driver", request_driver, trip, compensate=withdraw_request)
    # A timeout that nothing catches fails the job. That, or a cancel, runs the two compensations.
    plate = await job.wait_for_event("driver", DRIVER_ACCEPTED, trip.id, timeout=timedelta(minutes=5))
    await job.drop_compensations("driver-on-the-way")
    cents = await job.wait_for_event("ride", RIDE_ENDED, trip.id)
    await job.step("charge", charge, hold, cents)
    return plate


async def main() -> None:
    async with bikesched:
        trip = Trip(id=uuid4().hex, destination="the airport")
        booking = await bikesched.schedule(book_taxi, trip, reference=trip.id)
        await bikesched.publish(DRIVER_ACCEPTED, trip.id, "TX-42")
        await bikesched.publish(RIDE_ENDED, trip.id, 2350)
        print("driven by", await booking.result())


if __name__ == "__main__":
    asyncio.run(main())
