"""Permits within a group."""

from datetime import UTC, datetime, timedelta

import pytest

from bikesched import JobFailed, PermanentError, Rate, TypedJob
from tests.limits.support import Gated, results, with_witness
from tests.support.nodes import QUICK, reaches
from tests.support.waiting import until


async def test_a_group_goes_by_due_time_then_scheduling_order_and_priority_is_between_groups(make_node):
    producer, node = make_node(work=False), make_node(slots=1)
    gated, past = Gated(node, group_concurrency=1), datetime.now(UTC) - timedelta(hours=1)
    gated.release()
    await producer.start()
    handles = [
        await producer.schedule("job", "third", group="a", priority=9),
        await producer.schedule("job", "first", group="a", at=past),
        await producer.schedule("job", "second", group="a", at=past, priority=5),
        await producer.schedule("job", "urgent", group="b", priority=1),
    ]
    await node.start()
    await results(handles)
    assert gated.started == ["urgent", "first", "second", "third"]


async def test_a_job_keeps_its_permit_through_waits_and_retries(node):
    runs = []

    @node.handler("job", group_concurrency=1, retry=QUICK)
    async def bumpy(job):
        runs.append(job.payload)
        await job.sleep("nap", 0.02)
        if job.attempt == 1:
            raise ValueError("again")

    await results(await node.schedule_many("job", range(3), group="g"))
    assert runs == sorted(runs)
    assert len(runs) >= 6


async def test_a_job_that_is_not_due_holds_up_nobody(node):
    Gated(node, group_concurrency=1).release()
    await node.schedule("job", group="g", delay=3600)
    await results([await node.schedule("job", group="g", delay=0.05), await node.schedule("job", group="g")])


async def test_each_group_has_its_own_permits_and_a_job_without_one_needs_none(make_node):
    node = make_node(shutdown_timeout=0)
    gated, settle = Gated(node, group_concurrency=2), with_witness(node)
    await node.start()
    for group in ("a", 7, None):
        await node.schedule_many("job", [str(group)] * 4, group=group)
    await gated.has_started(8)
    await settle()
    assert sorted(gated.started) == ["7"] * 2 + ["None"] * 4 + ["a"] * 2


async def test_every_ending_passes_the_permit_on_and_a_retried_job_queues_again(node, db):
    @node.handler("job", group_concurrency=1)
    async def obey(job):
        if await job.wait_for_event("order", "order", job.id) == "fail" and not mended:
            raise PermanentError("as told")

    mended, settle = False, with_witness(node)
    failed, cancelled, deleted, last = await node.schedule_many("job", range(4), group="g")
    await node.publish("order", failed.id, "fail")
    await reaches(cancelled, "waiting")
    await cancelled.cancel()
    await reaches(deleted, "waiting")
    await db.execute("DELETE FROM bikesched_jobs WHERE id = $1", deleted.id)
    await reaches(last, "waiting")
    mended = True
    assert await failed.retry()
    await settle()
    assert (await failed.info()).state == "scheduled"
    await node.publish("order", last.id, "succeed")
    await results([last, failed])


async def test_waiting_for_a_child_in_ones_own_full_group_raises(node):
    @node.handler("job", group_concurrency=1, retry=QUICK)
    async def parent(job):
        if job.payload == "parent":
            await job.call("child", "job", "child", group="g")

    with pytest.raises(JobFailed, match="own group"):
        await (await node.schedule("job", "parent", group="g")).result(20)


@pytest.mark.parametrize("waiting", [5, 12_000])
async def test_a_stricter_limit_applies_to_jobs_that_have_not_started(make_node, db, waiting):
    old, new = make_node(), make_node(shutdown_timeout=0)
    Gated(old)
    gated, settle = Gated(new, group_concurrency=1), with_witness(new)
    async with old:
        await old.queue("default").pause()
        await old.schedule_many("job", range(waiting), group="g")
        await until(lambda: db.fetchval("SELECT bool_and(gate IS NULL) FROM bikesched_jobs"))
    await db.execute("SELECT bikesched_resume_queue('default')")
    await new.start()
    await gated.has_started(1)
    await settle()
    assert gated.started == [0]


async def test_a_looser_limit_reaches_every_group(make_node):
    old, new = make_node(queues=["other"]), make_node()
    Gated(old, group_rate=Rate(1, per=3600))
    gated, job = Gated(new), TypedJob("job", int)
    gated.release()
    await old.start()
    await old.schedule_many(job, [job.with_options(n, group=n // 3) for n in range(4500)])
    await new.start()
    await gated.has_started(4500)


@pytest.mark.parametrize(("settings", "limits"), [({"slots": 1}, {}), ({}, {"concurrency": 1})], ids=str)
async def test_an_urgent_group_keeps_the_room_that_it_frees(make_node, settings, limits):
    producer, node = make_node(work=False), make_node(**settings)
    gated, settle = Gated(node, group_concurrency=1, **limits), with_witness(node)
    await producer.start()
    await producer.schedule_many("job", ["idle"] * 5, group="a")
    await producer.schedule_many("job", ["urgent"] * 5, group="b", priority=1)
    await node.start()
    for count in range(1, 6):
        await gated.has_started(count)
        if limits:
            await settle()  # a claim that is under way would race for the room
        gated.release(1)
    gated.release()
    assert await gated.has_started(10) == ["urgent"] * 5 + ["idle"] * 5
