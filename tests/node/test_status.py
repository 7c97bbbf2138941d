"""What a node reports of itself, and the texts that it shares with the SQL functions."""

import asyncio

from bikesched._store.lanes import LaneKey
from tests.support.nodes import node_of, reaches
from tests.support.waiting import until


async def test_a_node_is_idle_only_while_it_holds_no_job(node):
    status, go_on = node_of(node), asyncio.Event()

    @node.handler("job")
    async def job(job):
        await go_on.wait()

    handle = await node.schedule(job)
    result = asyncio.create_task(handle.result(20))
    await until(lambda: status.running_jobs() == status.awaited_jobs() == {handle.id})
    assert not status.idle
    go_on.set()
    await result
    await until(lambda: status.idle)
    assert not status.awaited_jobs()


async def test_a_node_takes_the_lanes_of_its_handlers_and_queues(make_node, db):
    node = make_node(queues=["served"])

    @node.handler("job")
    async def job(job): ...

    await node.start()
    text = await db.fetchval("SELECT bikesched_lane('job', 'served', -5, 0, 0)")
    lane = LaneKey.parse(text)
    assert (lane, str(lane)) == (("job", "served", -5, "first"), text)
    assert node_of(node).takes(lane)
    assert not node_of(node).takes(lane._replace(queue="other"))
    assert not node_of(node).takes(lane._replace(name="other"))


async def test_a_notification_of_a_later_release_is_ignored(node, producer, db, caplog):
    @node.handler("job")
    async def job(job): ...

    await db.execute("SELECT bikesched_notify(E'unknown\\nargument')")
    await reaches(await producer.schedule("job"), "succeeded")
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
