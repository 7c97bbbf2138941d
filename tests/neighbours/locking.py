"""An operator's open transaction."""

from contextlib import asynccontextmanager

from bikesched._store.dsn import parse_dsn

JOB_LOCKS = {
    "update": "UPDATE bikesched_jobs SET priority = 5 WHERE id = ANY ($1)",
    "delete": "DELETE FROM bikesched_jobs WHERE id = ANY ($1)",
    "select": "SELECT FROM bikesched_jobs WHERE id = ANY ($1) FOR UPDATE",
}
STEP_LOCK = "SELECT FROM bikesched_steps WHERE job_id = ANY ($1) FOR UPDATE"


@asynccontextmanager
async def holding(dsn, statement, *arguments):
    """Runs the statement in a transaction that is rolled back when the block ends."""
    connection = await parse_dsn(dsn).connect()
    try:
        await connection.execute("BEGIN")
        await connection.execute(statement, *arguments)
        yield
        await connection.execute("ROLLBACK")
    finally:
        connection.terminate()


def locking(dsn, *handles, how=JOB_LOCKS["select"]):
    return holding(dsn, how, [handle.id for handle in handles])
