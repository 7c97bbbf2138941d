"""A sync for each tenant: a burst of changes makes one run, and no tenant has two at once or crowds out the rest.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile

from pydantic import BaseModel

from bikesched import Bikesched, Embedded, Job, JobHandle

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))

QUIET_SECONDS = 1


class Change(BaseModel):
    tenant: str
    version: int


async def upload(change: Change) -> None:
    print(f"{change.tenant} is synced up to version {change.version}")


@bikesched.handler("sync-tenant", concurrency=10)  # across all nodes
async def sync_tenant(job: Job[Change]) -> None:
    await job.step("upload", upload, job.payload)


async def on_change(change: Change) -> JobHandle[None]:
    """A sync that has not started takes the newest payload. One that has started gets a single successor."""
    return await bikesched.schedule(sync_tenant, change, unique_key=change.tenant, debounce=QUIET_SECONDS)


async def main() -> None:
    async with bikesched:
        changes = [Change(tenant=tenant, version=n) for n in (1, 2, 3) for tenant in ("tenant-1", "tenant-2")]
        for handle in [await on_change(change) for change in changes]:
            await handle.result()


if __name__ == "__main__":
    asyncio.run(main())
