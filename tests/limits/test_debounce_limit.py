"""`debounce_limit` bounds how long `debounce` puts a job off."""

import asyncpg
import pytest

from bikesched import Bikesched, InvalidArgument, TypedJob

JOB = TypedJob("job")
DELAY = "SELECT date_part('epoch', run_at - created_at) FROM bikesched_jobs WHERE id = $1"


async def test_calls_that_never_stop_still_get_a_run_within_each_limit(bikesched_harness):
    bikesched, runs = Bikesched(), []

    @bikesched.handler("job", fair=True, group_concurrency=1)
    async def note(job):
        runs.append((job.payload, round((await harness.now() - began).total_seconds())))

    harness = await bikesched_harness(bikesched)
    began = await harness.now()
    for number in range(7):
        await bikesched.schedule("job", number, group="g", unique_key="k", debounce=30, debounce_limit=50)
        await harness.advance(20)
    await harness.advance(100)
    assert runs == [(2, 50), (5, 110), (6, 150)]


async def test_the_shortest_limit_holds_through_sql_and_a_callers_transaction(node, db):
    handle = await node.schedule(JOB, 1, unique_key="k", debounce=900, debounce_limit=600)
    assert await db.fetchval(DELAY, handle.id) == 600
    async with db.transaction():
        await db.execute(
            "SELECT bikesched_schedule('job', unique_key => 'k', debounce => '1 h', debounce_limit => '5 min')"
        )
        await node.schedule(JOB, 3, unique_key="k", debounce=900, debounce_limit=800, connection=db)
    await node.schedule(JOB, 4, unique_key="k", debounce=900)
    assert await db.fetchval(DELAY, handle.id) == 300


async def test_an_item_with_a_time_of_its_own_drops_the_limit_with_the_debounce(node, db):
    items = [JOB.with_options(1, delay=900)]
    [handle] = await node.schedule_many(JOB, items, unique_key="k", debounce=5, debounce_limit=10)
    assert await db.fetchval(DELAY, handle.id) == 900


async def test_a_limit_needs_a_debounce_and_must_not_be_negative(node, db):
    with pytest.raises(InvalidArgument, match="debounce_limit needs a debounce"):
        await node.schedule(JOB, 1, unique_key="k", debounce_limit=1)
    with pytest.raises(InvalidArgument, match="debounce_limit must be zero or more"):
        await node.schedule(JOB, 1, unique_key="k", debounce=1, debounce_limit=-1)
    with pytest.raises(asyncpg.InvalidParameterValueError, match="debounce_limit needs a debounce"):
        await db.execute("SELECT bikesched_schedule('job', debounce_limit => '1 s')")
