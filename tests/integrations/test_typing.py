"""What a user's type checker makes of the blocking face and of SQLAlchemy's objects."""

from mypy import api

USER = """
from typing import assert_type
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session
from bikesched import Bikesched, JobInfo, TypedJob

bikesched, JOB = Bikesched(), TypedJob("job", int, str)
handle = bikesched.sync.schedule(JOB, 1)
assert_type(handle.result(5), str)
assert_type(handle.info(), JobInfo)
assert_type(handle.cancel(reason="why"), bool)
bikesched.sync.schedule(JOB, "one")  # type: ignore
bikesched.sync.queue("mail").pause(untill=5)  # type: ignore

Accepted = AsyncSession | AsyncConnection | async_scoped_session[AsyncSession]

async def use(good: Accepted, a: Session, b: AsyncEngine) -> None:
    await bikesched.schedule(JOB, 1, connection=good)
    await bikesched.schedule(JOB, 1, connection=a)  # type: ignore
    await bikesched.schedule(JOB, 1, connection=b)  # type: ignore
"""


def test_right_calls_pass_and_wrong_ones_do_not():
    """Under --strict, a `type: ignore` that is not needed is an error."""
    report, _, status = api.run(["--strict", "--config-file=", "--follow-imports=silent", "-c", USER])
    assert status == 0, report
