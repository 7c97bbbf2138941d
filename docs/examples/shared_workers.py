"""Tenants who share workers: one tenant's large import does not make another's small one wait.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile

from bikesched import Bikesched, Embedded, Job, JobState

database = os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples")
bikesched = Bikesched(database, slots=4)


async def fetch_contact(number: int) -> None:
    await asyncio.sleep(0.05)


@bikesched.handler("import-contact", fair=True)
async def import_contact(job: Job[int]) -> None:
    await job.step("fetch", fetch_contact, job.payload)


async def main() -> None:
    async with bikesched:
        await bikesched.schedule_many(import_contact, range(2000), group="megacorp")
        for handle in await bikesched.schedule_many(import_contact, range(5), group="corner-shop"):
            await handle.result()

        [largest] = await bikesched.admin.groups(name=import_contact, limit=1)
        print(f"corner-shop is done while {largest.group} still waits, with {largest.due:,} contacts")
        await bikesched.admin.cancel(name=import_contact, group="megacorp", state=JobState.SCHEDULED)


if __name__ == "__main__":
    asyncio.run(main())
