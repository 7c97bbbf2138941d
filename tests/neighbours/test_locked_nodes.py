"""An operator's lock on the rows of nodes neither kills the live ones nor keeps the dead ones alive."""

import asyncio

import pytest

from bikesched import PermanentError
from tests.neighbours.locking import holding, locking
from tests.neighbours.workers import unsupervised
from tests.support.waiting import until


async def test_live_nodes_keep_their_jobs_and_take_over_those_of_the_dead(make_node, spawn, dsn, db):
    node, runs, finish = make_node(node_timeout=3), [], asyncio.Event()

    @node.handler("long")
    async def long(job):
        runs.append(job.id)
        await finish.wait()

    await node.start()
    kept, orphan = await node.schedule(long), await node.schedule("harmless", "/nowhere")
    worker = unsupervised(spawn, dsn, node_timeout=2)
    await worker.wait_for_output("harmless begins", 60)
    async with holding(dsn, "SELECT FROM bikesched_nodes FOR UPDATE"):
        worker.kill()
        await until(lambda: db.fetchval("SELECT bool_and(expires_at < now() - interval '1 s') FROM bikesched_nodes"))

        @node.handler("harmless")
        async def take_over(job):
            return "moved"

        assert await orphan.result(20) == "moved"
        finish.set()
        await kept.result(20)
        assert len(runs) == 1
        await node.stop()


async def test_a_live_node_whose_row_is_locked_is_not_overdue(make_node, dsn, db):
    await make_node(node_timeout=3).start()
    async with holding(dsn, "SELECT FROM bikesched_nodes FOR UPDATE"):
        await until(lambda: db.fetchval("SELECT expires_at < now() FROM bikesched_nodes"))
        await until(lambda: db.fetchval("SELECT bikesched_is_beating(id, seen_at, expires_at) FROM bikesched_nodes"))


@pytest.mark.parametrize("ending", ["succeeded", "failed"])
async def test_a_job_that_is_locked_while_its_node_stops_does_not_run_again(make_node, dsn, db, ending):
    first, second, runs, finish = make_node(shutdown_timeout=0), make_node(), [], asyncio.Event()

    async def pay(job):
        runs.append(job.id)
        await finish.wait()
        if ending == "failed":
            raise PermanentError("declined")
        return "paid"

    for node in (first, second):
        node.handler("pay")(pay)
    await first.start()
    job_id = (handle := await first.schedule("pay")).id
    await until(lambda: runs)
    async with locking(dsn, handle):
        finish.set()
        await first.stop()
        await second.start()
        assert await db.fetchval("SELECT locked FROM bikesched_recover(NULL)") == [job_id]
    await until(lambda: db.fetchval("SELECT state = $1 FROM bikesched_jobs", ending))
    stored = await db.fetchval("SELECT coalesce(result, error->>'message') FROM bikesched_jobs")
    assert (runs, stored) == ([job_id], {"succeeded": '"paid"', "failed": "declined"}[ending])
    assert not await db.fetch("TABLE bikesched_parked_outcomes")
