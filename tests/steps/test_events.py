"""Which event a wait takes, and that none is missed."""

import asyncio
import random
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from bikesched import TypedEvent, WaitTimeout
from tests.steps.helpers import PATIENCE, declare, error_of, result_of, start
from tests.support.nodes import reaches


class Payment(BaseModel):
    cents: int


PAID = TypedEvent("paid", Payment)


async def peek(job):
    """The event that the job sees right now, or None."""
    since = job.payload and datetime.now(UTC) - timedelta(seconds=job.payload)
    try:
        return await job.wait_for_event("peek", "e", 1, timeout=0, since=since)
    except WaitTimeout:
        return None


async def test_an_event_goes_to_every_job_that_waits_for_its_name_and_key(node):
    async def handler(job):
        return (await job.wait_for_event("payment", PAID, job.payload)).cents

    *waiting, other = await node.schedule_many(declare(node, handler), [7, "7", 8])
    await reaches(waiting[0], "waiting")
    await node.publish("refunded", 8, {"cents": 1})
    await node.publish(PAID, 7, Payment(cents=5))
    assert [await handle.result(PATIENCE) for handle in waiting] == [5, 5]
    await reaches(other, "waiting")


async def test_each_wait_takes_the_oldest_event_that_its_job_has_not_taken(node):
    async def handler(job):
        first = await job.wait_for_event("a", "e", 1)
        return [first, *await asyncio.gather(*(job.wait_for_event(name, "e", 1) for name in "bcd"))]

    ids = [await node.publish("e", 1, n, idempotency_key=n) for n in (1, 1, 2, 3)]
    handle = await start(node, handler)
    await reaches(handle, "waiting")
    await node.publish("e", 1, 4)
    assert await handle.result(PATIENCE) == [1, 2, 3, 4]
    assert ids[0] == ids[1]


async def test_a_job_sees_earlier_events_only_if_they_are_recent_and_untaken(node, db):
    async def seen(since=None):
        return await (await node.schedule("peek", since)).result(PATIENCE)

    declare(node, peek)
    await node.publish("e", 1, "old")
    await db.execute("UPDATE bikesched_events SET published_at = published_at - interval '6 minutes'")
    await node.publish("e", 1, "expired", ttl=0.001)
    await node.publish("e", 1, "recent")
    assert [await seen(), await seen(), await seen(60), await seen(600)] == ["recent", None, "recent", "old"]


async def test_an_event_counts_only_if_published_before_the_deadline(make_node, db):
    async def handler(job):
        return await job.wait_for_event("wait", "e", job.payload, timeout=600)

    node = make_node()
    await node.start()
    in_time, late = await node.schedule_many(declare(node, handler), [1, 2])
    for handle in (in_time, late):
        await reaches(handle, "waiting")
    await node.stop()
    await node.start(work=False)
    await node.publish("e", 1, "in time")
    await db.execute("UPDATE bikesched_steps SET deadline = now(), wake_at = now()")
    await db.execute("UPDATE bikesched_jobs SET wake_at = now()")
    await node.publish("e", 2, "late")
    await node.stop()
    await node.start(work=True)
    assert await in_time.result(PATIENCE) == "in time"
    assert (await error_of(late)).type == "WaitTimeout"


async def test_a_recorded_timeout_is_final(node):
    async def handler(job):
        seen = await peek(job)
        await job.publish("publish", "e", 1, "late")
        await job.sleep("replay", 0.05)
        return seen

    assert await result_of(node, handler) is None


async def test_an_event_of_the_wrong_type_fails_the_job_and_names_the_step(node):
    async def handler(job):
        await job.wait_for_event("payment", PAID, 1)

    await node.publish("paid", 1, {"cents": "many"})
    assert "step 'payment'" in (await error_of(await start(node, handler))).message


async def test_wait_for_any_takes_only_the_first(node):
    async def handler(job):
        choices = {"yes": (PAID, 1), "no": ("rejected", 1)}
        first, (label, payment) = await job.wait_for_any("a", choices), await job.wait_for_any("b", choices)
        return [*first, label, payment.cents]

    await node.publish("rejected", 1, "why")
    await node.publish(PAID, 1, Payment(cents=2))
    assert await result_of(node, handler) == ["no", "why", "yes", 2]


async def test_a_job_publishes_once_however_often_it_replays(node, db):
    ids = []

    async def handler(job):
        ids.append(await job.publish("tell", "e", 1))
        await job.sleep("replay", 0.05)

    await result_of(node, handler)
    assert ids == [row["id"] for row in await db.fetch("SELECT id FROM bikesched_events")] * 2


async def test_no_wake_up_is_lost_in_a_thousand_races(node, db):
    chance, connection_free = random.Random(2), asyncio.Lock()
    publishers = set()

    async def publish(key):
        await asyncio.sleep(chance.random() / 20)
        if key % 5:
            return await node.publish("e", key, key)
        async with connection_free, db.transaction():
            await node.publish("e", key, key, connection=db)
            return await asyncio.sleep(chance.random() / 500)

    async def handler(job):
        if job.payload not in started:
            started.add(job.payload)
            publishers.add(asyncio.create_task(publish(job.payload)))
            await asyncio.sleep(chance.random() / 20)
        return await job.wait_for_event("wait", "e", job.payload)

    started = set()
    handles = await node.schedule_many(declare(node, handler), range(1000))
    assert await asyncio.gather(*(handle.result(90) for handle in handles)) == list(range(1000))
    await asyncio.gather(*publishers)


async def test_every_event_of_a_large_batch_wakes_its_job(node):
    @node.handler("job")
    async def handler(job):
        return await job.wait_for_event("wait", "e", job.payload)

    keys = range(150)  # more than a few entries of the inbox hold
    handles = await node.schedule_many("job", keys)
    for handle in handles:
        await reaches(handle, "waiting")
    await asyncio.gather(*(node.publish("e", key, -key) for key in keys))
    assert [await handle.result(PATIENCE) for handle in handles] == [-key for key in keys]
