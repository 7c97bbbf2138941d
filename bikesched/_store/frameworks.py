"""What a web framework's integration needs of the store."""

from __future__ import annotations

from typing import NamedTuple
from uuid import UUID

from bikesched._codec.concealing import Concealer
from bikesched._model.info import JobInfo
from bikesched._store.jobs import job_info
from bikesched._store.release import table_names
from bikesched._store.session import Session, qualified


class StoredJob(NamedTuple):
    info: JobInfo
    node: str | None  # the name of the node that is running it
    payload: str
    result: str | None


async def job_with_values(session: Session, job_id: UUID, texts: Concealer) -> StoredJob | None:
    for row in await session.fetch("job_with_values", job_id):
        return StoredJob(job_info(row["info"], texts), row["node"], row["payload"], row["result"])
    return None


def emptying_script(schema: str) -> str:
    """Deletes all but the schema's version, for a test's database. With few rows this is faster than TRUNCATE."""
    tables = table_names()
    return qualified(schema, "".join(f"DELETE FROM {table};" for table in tables if table != "bikesched_migrations"))
