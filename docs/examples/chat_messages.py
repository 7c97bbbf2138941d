"""Chat messages that a phone sends again when it gets no reply: each is delivered once, in its room's order.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from uuid import uuid4

from pydantic import BaseModel

from bikesched import Bikesched, Embedded, Job, JobHandle, current_step

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))


class Message(BaseModel):
    id: str  # made by the phone, and the same each time that it sends the message
    room: str
    text: str


pushed: dict[str, str] = {}  # stands in for a push service that takes idempotency keys


async def push(message: Message) -> None:
    # A crash can run a step again. Its key stays the same, so the service can drop the repeat.
    pushed.setdefault(current_step().key, message.text)


@bikesched.handler("deliver-message", group_concurrency=1)
async def deliver(job: Job[Message]) -> None:
    await job.step("push", push, job.payload)


async def receive(message: Message) -> JobHandle[None]:
    return await bikesched.schedule(deliver, message, idempotency_key=message.id, group=message.room)


async def main() -> None:
    async with bikesched:
        message = Message(id=uuid4().hex, room="sunday-ride", text="Leaving at nine")
        first, again = await receive(message), await receive(message)
        await again.result()
        print(f"created: {first.created}, then {again.created}; pushed: {list(pushed.values())}")


if __name__ == "__main__":
    asyncio.run(main())
