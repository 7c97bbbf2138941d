"""Processes that are killed, frozen or stalled, and what becomes of their jobs."""

import asyncio
import time

import pytest

from bikesched import JobFailed, Retry
from tests.node.worker import start_worker
from tests.support.waiting import until


async def test_a_killed_nodes_job_goes_to_another_and_uses_no_attempt(node, spawn, dsn):
    worker = await start_worker(spawn, dsn, node_timeout=1)
    handle = await node.schedule("hang")
    await worker.wait_for_output("hanging")
    worker.kill()

    @node.handler("hang", retry=Retry(attempts=1))
    async def finish(job):
        return job.attempt

    assert await handle.result(30) == 1


@pytest.mark.parametrize("write", ["outcome", "step", "child"])
async def test_nothing_counts_that_a_frozen_node_writes_after_losing_its_job(make_node, spawn, dsn, db, write):
    node, taken, finish = make_node(node_timeout=4), asyncio.Event(), asyncio.Event()
    await node.start()
    frozen = await start_worker(spawn, dsn, node_timeout=1)
    handle = await node.schedule("freeze", write)
    await frozen.wait_for_output("freezing")

    @node.handler("freeze", concurrency=1)
    async def take_over(job):
        taken.set()
        await finish.wait()
        return "from the live node"

    await asyncio.wait_for(taken.wait(), 30)
    await node.schedule("freeze", "behind the limit", reference="limited")
    frozen.resume()
    await frozen.wait_for_output("no longer this node's")
    assert await (await node.schedule("echo", "it works on")).result(20) == "it works on"
    rows = await db.fetch("SELECT state FROM bikesched_jobs WHERE name <> 'echo' ORDER BY id")
    assert ([row["state"] for row in rows], (await handle.info()).steps) == (["running", "scheduled"], ())
    frozen.kill()
    finish.set()
    assert await handle.result(20) == "from the live node"


async def test_a_job_that_kills_its_process_fails_and_its_neighbours_succeed(make_node, spawn, dsn):
    async def supervise():
        while True:
            await spawn("tests.node.worker", '{"node_timeout": 0.8}', env={"BIKESCHED_DSN": dsn}).wait(100)

    async with make_node(node_timeout=2) as node:
        poison, healthy = await node.schedule("poison"), await node.schedule_many("healthy", range(3))
        supervisor = asyncio.create_task(supervise())
        try:
            with pytest.raises(JobFailed, match="keeps killing its process"):
                await poison.result(90)
            for handle in healthy:
                await handle.result(20)
                assert (await handle.info()).attempt == 1
        finally:
            supervisor.cancel()


async def test_a_handler_that_blocks_the_loop_runs_once_and_the_log_names_its_line(make_node, spawn, dsn, caplog):
    node, runs = make_node(node_timeout=1.5), []

    @node.handler("hang")
    async def block(job):
        runs.append(job.attempt)
        await until(lambda: others and "started" in others[0].output, 60)
        time.sleep(2.5)  # the line that blocks
        return "done"

    others = []
    await node.start()
    handle = await node.schedule(block)
    await until(lambda: runs)
    others.append(await start_worker(spawn, dsn, node_timeout=1.5))
    assert await handle.result(20) == "done"
    assert (runs, others[0].output.count("hanging")) == ([1], 0)
    assert "time.sleep(2.5)  # the line that blocks" in caplog.text
