"""`bikesched check`, and what operators see of held jobs and can do about them."""

import sys
import types

import asyncpg
import pytest
from prometheus_client import CollectorRegistry

from bikesched import Bikesched
from bikesched.contrib.prometheus import instrument
from tests.steps.deploys import MONTH, World, subscription, version
from tests.steps.test_renamed_steps import after_a_wait, before_a_postponement, release

EVERYTHING = """
SELECT (SELECT array_agg(j::text || j.xmin ORDER BY id) FROM bikesched_jobs j),
       (SELECT array_agg(s::text || s.xmin ORDER BY job_id, name) FROM bikesched_steps s)
"""


@pytest.fixture
def check(cli, monkeypatch):
    def check(app, *options):
        monkeypatch.setitem(sys.modules, "next_release", types.SimpleNamespace(app=app))
        return cli("check", "next_release:app", *options)

    return check


@pytest.fixture
def world():
    return World()


@pytest.fixture
async def harness(bikesched_harness, dsn, world):
    """With two subscriptions in their third month, one in its second, and one that has not started."""
    harness = await bikesched_harness(app := subscription(world), dsn=dsn)
    for count in (2, 1):
        await app.schedule_many("job", [None] * count)
        await harness.advance(MONTH + 1)
    await app.schedule("job", delay=100 * MONTH)
    return harness


async def test_check_lists_what_a_deploy_would_hold_and_changes_nothing(check, harness, world, dsn):
    connection = await asyncpg.connect(dsn)
    before, ran = await connection.fetchrow(EVERYTHING), len(world)
    for receipts in (None, "patched", "catch_up"):
        result = await check(subscription(world, receipts))
        assert (result.code, result.out) == (0, "Replayed 3 jobs: none would be held or fail.\n")

    result = await check(subscription(world, "plain"), "--json")
    [problem] = result.json["problems"]
    assert (result.code, problem["name"], problem["count"]) == (1, "job", 3)
    assert "would be held" in problem["cause"] and "'receipt-0'" in problem["cause"]
    result = await check(subscription(world, "plain"), "--sample", 2)
    assert result.code == 1 and "'receipt-0'" in result.out and "Replayed 2 jobs: 2 would" in result.out

    assert (await connection.fetchrow(EVERYTHING), len(world)) == (before, ran)
    await connection.close()


@pytest.mark.parametrize("shape", [after_a_wait, before_a_postponement])
async def test_check_finds_a_step_that_was_renamed_beside_or_after_the_mark(check, bikesched_harness, dsn, shape):
    harness = await bikesched_harness(app := release(shape, world := World()), dsn=dsn)
    await app.schedule("job")
    await harness.advance(5)
    result = await check(release(shape, world, "renamed"))
    assert result.code == 1 and "'charge-card'" in result.out
    assert (await check(release(shape, world, "guarded"))).code == 0
    assert world == ["charge"]


async def test_check_finds_a_value_that_no_longer_loads(check, harness):
    async def handler(job):
        await job.progress(1, 2)
        await job.step("charge-0", int, returns=int)

    result = await check(version(handler))
    assert result.code == 1 and "would fail" in result.out and "'charge-0'" in result.out


async def test_check_leaves_the_jobs_of_other_applications_alone(check, harness):
    assert (await check(Bikesched(), "--json")).json == {"ok": True, "checked": 0, "problems": []}


async def test_held_jobs_are_reported_and_can_be_let_go(cli, harness, world):
    await harness.deploy(app := subscription(world, "plain"))
    instrument(app, registry := CollectorRegistry())
    await harness.advance(MONTH)
    first, *_ = await app.admin.held()

    assert (await app.admin.attention()).held == {"job": 3}
    detail = await app.admin.job(first.id)
    assert (detail.obstacles, detail.divergence) == (("diverged",), first.divergence)
    assert registry.get_sample_value("bikesched_attempts_total", {"name": "job", "queue": "default", "outcome": "held"})
    assert [queue.held for queue in await app.admin.queues()] == [3]
    doctor = await cli("doctor")
    assert doctor.code == 1 and "holds 3 jobs" in doctor.out
    assert first.divergence in (await cli("jobs", "held")).out
    assert first.divergence in (await cli("jobs", "show", first.id)).out

    assert (await cli("jobs", "accept-changes", "--all")).code == 2
    assert (await cli("jobs", "accept-changes", first.id)).code == 0
    assert len(await harness.held()) == 2
    assert world.named("receipt") == [f"receipt-{month}" for month in range(4)]
    assert [entry.action for entry in await app.admin.history(first.id)] == ["accept_changes"]
    assert await app.admin.accept_changes(name="job") == 2
    assert await harness.held() == [] and not await app.admin.attention()

    await harness.deploy(subscription(World(), None))
    await harness.advance(MONTH)
    assert await harness.held() == []
