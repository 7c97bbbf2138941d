import asyncio
from uuid import uuid4

import pytest

from bikesched import Cron, JobNotFound
from tests.support.nodes import reaches
from tests.support.waiting import until


async def test_a_wait_shows_the_events_that_it_does_not_take(make_node, db):
    node = make_node()

    @node.handler("order")
    async def order(job):
        await job.step("price", lambda: 42)
        await job.wait_for_event("payment", "paid", 4711)

    await node.start()
    old, taken = await node.publish("paid", 4711), await node.publish("paid", 4711)
    await db.execute("UPDATE bikesched_events SET published_at = now() - interval '1 hour' WHERE id = $1", old)
    await db.execute("UPDATE bikesched_events SET taken_at = now() WHERE id = $1", taken)
    handle = await node.schedule("order", {"total": 42})
    await reaches(handle, "waiting")
    detail = await node.admin.job(handle.id)
    assert {event.id: event.why for event in detail.missed_events} == {old: "too_early", taken: "taken_by_another"}
    assert (detail.payload, detail.step_results, detail.obstacles) == ('{"total":42}', {"price": "42"}, ())
    hidden = await node.admin.job(handle.id, values=False)
    assert (hidden.payload, hidden.step_results) == (None, {})
    with pytest.raises(JobNotFound):
        await node.admin.job(uuid4())


async def test_obstacles_say_why_a_due_job_does_not_start(make_node):
    node = make_node()

    @node.handler("sync", concurrency=1, group_concurrency=1)
    async def sync(job):
        await asyncio.Event().wait()

    await node.start()
    running = await node.schedule("sync", group="a")
    await reaches(running, "running")
    await node.queue("mail").pause()
    for handle, obstacles in [
        (running, ()),
        (await node.schedule("sync", group="a"), ("group",)),
        (await node.schedule("sync"), ("concurrency",)),
        (await node.schedule("unknown", queue="mail"), ("unhandled", "paused")),
    ]:
        assert (await node.admin.job(handle.id)).obstacles == obstacles
    await running.cancel()


async def test_queues_have_depth_and_age_also_while_no_node_works(make_node, db):
    async with make_node(work=False) as node:
        await node.schedule("mail", queue="mail", priority=9)
        await node.schedule("mail", queue="mail", priority=-1, reference="old")
        await node.schedule("mail", queue="mail", delay=3600)
        await node.schedule("report", delay=0.001)
        await db.execute("""UPDATE bikesched_jobs SET created_at = now() - interval '1h', run_at = now() - interval '1h'
                            WHERE reference = 'old'""")
        await node.queue("idle").pause()
        default, idle, mail = await node.admin.queues()
    assert (mail.name, mail.due, mail.scheduled, mail.paused, mail.nodes) == ("mail", 2, 3, False, 0)
    assert 3600 <= mail.oldest_due_age < 3700
    assert (idle.due, idle.oldest_due_age, idle.paused, idle.paused_until) == (0, None, True, None)
    assert default.due == 1


async def test_attention_lists_what_will_not_mend_itself(make_node, db):
    node = make_node(queues=["default"], node_name="alive")

    @node.handler("mail")
    async def mail(job): ...

    await node.start()
    await node.schedule("later", delay=3600)
    assert not await node.admin.attention()
    await node.schedule("mail", queue="elsewhere")
    await node.schedule("grouped", group="tenant")
    await node.queue("default").pause()
    await node.schedule("mail")
    await db.execute("""INSERT INTO bikesched_nodes
                        VALUES (gen_random_uuid(), 'gone', 1, 1, 0, NULL, '{mail}', now(), now(), now())""")
    attention = await node.admin.attention()
    assert [(b.name, b.queue, b.due) for b in attention.unhandled] == [
        ("grouped", "default", 1),
        ("mail", "elsewhere", 1),
    ]
    assert attention.paused_queues == {"default": None}
    assert [dead.name for dead in attention.dead_nodes] == ["gone"]
    assert [(n.name, n.alive) for n in await node.admin.nodes()] == [("alive", True), ("gone", False)]


async def test_activity_adds_up_what_nodes_report(make_node):
    node = make_node(node_timeout=4)

    @node.handler("mail")
    async def mail(job): ...

    await node.start()
    await node.schedule_many("mail", range(7))

    async def reported():
        points = await node.admin.activity(period=1, points=60)
        return sum(point.succeeded for point in points) == 7 and points

    points = await until(reported)
    assert len(points) == 60
    assert all((point.queue_delay is None) == (point.started == 0) for point in points)


async def test_recurrences_are_listed_by_id(node):
    for name in "cab":
        await node.recurring(name).set("report", Cron("0 3 * * *"))
    assert [info.id for info in await node.admin.recurring()] == ["a", "b", "c"]
    assert [info.id for info in await node.admin.recurring(after="a", limit=1)] == ["b"]
