"""Tests that are timed by `faces.harness`, as a user would write them."""

from datetime import timedelta

import pytest

from bikesched import Bikesched, Daily, Job
from bikesched.testing import StartHarness


@pytest.mark.parametrize("number", range(12))
async def test_start(bikesched_harness: StartHarness, number: int) -> None:
    harness = await bikesched_harness(Bikesched())
    assert harness.dsn


async def test_year(bikesched_harness: StartHarness) -> None:
    bikesched, days = Bikesched(), []

    @bikesched.handler("report", recurrence=Daily("03:00"))
    async def report(job: Job[None]) -> None:
        days.append(job.id)

    await (await bikesched_harness(bikesched)).advance(timedelta(days=365))
    assert len(days) == 365
