"""A dead-letter table: each job that fails for good leaves exactly one row in a table of your own.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile
from contextlib import suppress

import asyncpg
from pydantic_core import to_json

from bikesched import Bikesched, Embedded, ErrorInfo, Job, JobFailed, Retry

bikesched = Bikesched(os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples"))

# An application would create the table in a migration. Here the lock keeps two jobs from creating it at once.
TABLE = """
SELECT pg_advisory_xact_lock(1);
CREATE TABLE IF NOT EXISTS dead_letters (job_id uuid PRIMARY KEY, name text, payload json, error text)
"""


@bikesched.handler("call-partner", retry=Retry(attempts=3, delay=0.1))
async def call_partner(job: Job[str]) -> None:
    raise ConnectionError(f"{job.payload} does not answer")


async def file_letter(connection: asyncpg.Connection, job: Job, error: ErrorInfo) -> None:
    await connection.execute(TABLE)
    await connection.execute(
        # A job that is retried by hand can fail again.
        "INSERT INTO dead_letters VALUES ($1, $2, $3, $4) ON CONFLICT (job_id) DO UPDATE SET error = excluded.error",
        job.id,
        job.name,
        to_json(job.payload, inf_nan_mode="strings").decode(),
        str(error),
    )


@bikesched.on_failure()  # for every job that has no failure handler of its own
async def dead_letter(job: Job, error: ErrorInfo) -> None:
    await job.transaction("file", file_letter, job, error)
    print(f"filed {job.name}: {error}")


async def main() -> None:
    async with bikesched:
        handle = await bikesched.schedule(call_partner, "the warehouse")
        with suppress(JobFailed):
            await handle.result()


if __name__ == "__main__":
    asyncio.run(main())
