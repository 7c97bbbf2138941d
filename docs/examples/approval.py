"""An approval that reminds after a day, escalates after three, and expires after a week.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from contextlib import suppress
from datetime import timedelta
from typing import Literal
from uuid import uuid4

from bikesched import Bikesched, Embedded, Job, TypedEvent, WaitTimeout

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))

DECIDED = TypedEvent("expense-decided", bool)

STAGES = [
    ("ask", "team lead", timedelta(days=1)),
    ("remind", "team lead", timedelta(days=2)),
    ("escalate", "head of finance", timedelta(days=4)),
]


async def notify(stage: str, role: str, expense_id: str) -> None:
    print(f"{stage}: {role}")


@bikesched.handler("approve-expense")
async def approve_expense(job: Job[str]) -> Literal["approved", "rejected", "expired"]:
    for stage, role, timeout in STAGES:
        await job.step(stage, notify, stage, role, job.payload)
        # A decision that comes between two waits is not lost: the next wait takes it.
        with suppress(WaitTimeout):
            approved = await job.wait_for_event(f"after-{stage}", DECIDED, job.payload, timeout=timeout)
            return "approved" if approved else "rejected"
    return "expired"


async def main() -> None:
    async with bikesched:
        expense_id = uuid4().hex
        handle = await bikesched.schedule(approve_expense, expense_id)
        await bikesched.publish(DECIDED, expense_id, True)
        print("the expense is", await handle.result())


if __name__ == "__main__":
    asyncio.run(main())
