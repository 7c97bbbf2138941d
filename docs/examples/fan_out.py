"""Thumbnails for an album: a child job for each photo, four at a time. The parent holds no slot while it waits.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile

from pydantic import BaseModel

from bikesched import Bikesched, Embedded, Job, PermanentError

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))


class Gallery(BaseModel):
    thumbnails: list[str] = []
    skipped: list[str] = []


@bikesched.handler("thumbnail")
async def thumbnail(job: Job[str]) -> str:
    if not job.payload.endswith(".jpg"):
        raise PermanentError(f"{job.payload} is no photo")
    return f"small/{job.payload}"


@bikesched.handler("gallery")
async def gallery(job: Job[list[str]]) -> Gallery:
    # Without return_exceptions, the first failure would be raised here, and would cancel the other children.
    results = await job.map("thumbnails", thumbnail, job.payload, parallelism=4, return_exceptions=True)
    return Gallery(
        thumbnails=[result for result in results if isinstance(result, str)],
        skipped=[file for file, result in zip(job.payload, results, strict=True) if isinstance(result, Exception)],
    )


async def main() -> None:
    async with bikesched:
        handle = await bikesched.schedule(gallery, [f"{n}.jpg" for n in range(6)])
        print(await handle.result())


if __name__ == "__main__":
    asyncio.run(main())
