import asyncio

from tests.support.waiting import until


async def test_healthy_only_between_start_and_stop(make_node):
    node = make_node()
    assert "not started" in (await node.health()).reasons[0]
    async with node:
        health = await node.health()
        assert (health.ok, health.reasons) == (True, ())
    assert not await node.health()


async def test_it_answers_while_the_database_hangs_and_recovers_with_it(make_node, proxy):
    node = make_node(proxy.dsn)
    await node.start()
    proxy.freeze()
    assert (await asyncio.wait_for(node.health(), 8)).reasons == ("the database gave no answer within 2 s",)
    proxy.restore()
    await until(node.health)


async def test_a_long_outage_names_the_database_and_the_heartbeat(make_node, proxy):
    node = make_node(proxy.dsn, node_timeout=1)
    await node.start()
    proxy.cut()

    async def both_reasons():
        reasons = (await node.health()).reasons
        return len(reasons) == 2 and "heartbeat" in reasons[1]

    await until(both_reasons)
    proxy.restore()
    await until(node.health)


async def test_missing_tables_are_a_reason(make_node, db):
    node = make_node(work=False, schema="gone")
    await node.start()
    await db.execute("DROP SCHEMA gone CASCADE")
    assert "missing" in (await node.health()).reasons[0]


async def test_a_stopping_node_is_not_ready(make_node):
    node, entered, leave = make_node(shutdown_timeout=30), asyncio.Event(), asyncio.Event()

    @node.handler("slow")
    async def slow(job):
        entered.set()
        await leave.wait()

    async def says_stopping():
        return (await node.health()).reasons == ("the node is stopping",)

    await node.start()
    await node.schedule(slow)
    await entered.wait()
    stopping = asyncio.create_task(node.stop())
    await until(says_stopping)
    leave.set()
    await stopping
