"""Jobs that block the event loop, keep the GIL or fork, on real processes."""

import os
import signal

import pytest

from bikesched import Bikesched, InvalidArgument, JobFailed
from bikesched._app.internal import settings_of
from tests.cli.leftovers import running
from tests.cli.test_worker import probe
from tests.neighbours.workers import pids_that_began, supervised, unsupervised
from tests.support.waiting import until


def test_stall_timeout_follows_node_timeout_unless_it_is_given():
    given = {"node_timeout": 2}, {"stall_timeout": 7}, {"stall_timeout": None}
    assert [settings_of(Bikesched(**settings)).stall_timeout for settings in given] == [20, 7, None]
    with pytest.raises(InvalidArgument, match="stall_timeout"):
        Bikesched(stall_timeout=0)


async def test_a_job_that_blocks_the_loop_for_good_fails_alone(producer, spawn, dsn, db, tmp_path):
    others = await producer.schedule_many("harmless", [str(tmp_path / "go")] * 50)
    blocker = await producer.schedule("block", 600)
    worker = supervised(spawn, dsn, node_timeout=2, stall_timeout=1)
    with pytest.raises(JobFailed, match=r"blocked the event loop .* in in_a_task_of_its_own"):
        await blocker.result(90)
    assert await db.fetchval("SELECT max(crashes) FROM bikesched_jobs WHERE name = 'harmless'") == 0
    (tmp_path / "go").touch()
    for handle in others:
        await handle.result(30)
    stalled = pids_that_began(worker, "block")
    assert len(stalled) == 3 and not any(map(running, stalled))
    assert f"job {blocker.id} (block) has blocked" in worker.output and "# the line that blocks" in worker.output


@pytest.mark.parametrize(("name", "payload", "line"), [("block", 600, "in_a_task"), ("gil", [600], "keep_the_gil")])
async def test_a_stalled_process_is_dead_before_its_job_moves(make_node, spawn, dsn, tmp_path, name, payload, line):
    hold = tmp_path / "hold"
    async with make_node(node_timeout=3) as node:
        handle = await node.schedule(name, payload)
        worker = supervised(spawn, dsn, hold_start=hold, node_timeout=3, stall_timeout=1)
        [stalled] = await until(lambda: pids_that_began(worker, name), 60)
        hold.touch()

        @node.handler(name)
        async def take_over(job):
            return running(stalled)

        assert await handle.result(60) is False
    hold.unlink()
    assert line in await worker.wait_for_output("is ready", 60, count=2)


async def test_a_stalled_node_with_no_supervisor_loses_its_jobs(make_node, spawn, dsn):
    async with make_node(node_timeout=2) as node:
        handle = await node.schedule("block", 600)
        await unsupervised(spawn, dsn, node_timeout=1, stall_timeout=1).wait_for_output("block begins", 60)

        @node.handler("block")
        async def take_over(job):
            return "moved"

        assert await handle.result(30) == "moved"


async def test_with_no_stall_timeout_a_blocked_worker_is_left_alone_and_fails_its_probes(producer, spawn, dsn):
    handle = await producer.schedule("block", 600)
    worker = supervised(spawn, dsn, "--health-port", 0, node_timeout=0.4, stall_timeout=None)
    [pid] = await until(lambda: pids_that_began(worker, "block"), 60)
    try:
        assert (await probe(worker)).status_code == 503  # after more than ten times node_timeout
        assert running(pid) and (await handle.info()).state == "running"
    finally:
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(("name", "payload"), [("gil", [3]), ("block", 4)])
async def test_work_that_outlasts_the_lease_is_recorded_if_no_node_took_the_job(producer, spawn, dsn, name, payload):
    handle = await producer.schedule(name, payload)
    worker = unsupervised(spawn, dsn, node_timeout=2, stall_timeout=1)
    assert await handle.result(60) == "done"
    assert len(pids_that_began(worker, name)) == 1


async def test_a_lease_that_lapses_for_want_of_the_gil_counts_as_a_crash(producer, spawn, dsn, db):
    """The heartbeat's thread gets a turn now and then, but too seldom for a beat to succeed."""
    handle = await producer.schedule("gil", [0.5] * 12)
    await db.execute("UPDATE bikesched_jobs SET begun = 1, crashes = 7, blame = 10")  # one crash short of failing
    unsupervised(spawn, dsn, node_timeout=1)
    with pytest.raises(JobFailed, match="holding the GIL"):
        await handle.result(60)


async def test_a_forked_process_dies_of_sigterm_as_it_would_outside_the_worker(producer, spawn, dsn):
    worker = supervised(spawn, dsn)
    await worker.wait_for_output("is ready", 60)
    assert await (await producer.schedule("fork")).result(20) == -signal.SIGTERM
    assert "stopping" not in worker.output
