"""A lock on a mailbox's rows delays only the job that needs them."""

import asyncio

import pytest

from bikesched import JobCancelled
from tests.mailboxes.support import INBOX, reader, unread
from tests.neighbours.locking import holding
from tests.neighbours.test_locks import node, others_go_on  # noqa: F401 (a fixture)
from tests.support.nodes import reaches
from tests.support.waiting import until

HOLDER_LOCK = "UPDATE bikesched_mailbox_holders SET since = since"


async def nobody_waits(node, db):  # noqa: F811
    await others_go_on(node)
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    assert await db.fetchval(waiting) == 0


async def test_a_first_take_whose_holder_is_locked_waits_alone(node, dsn, db):  # noqa: F811
    handle = await node.schedule(reader(node), 1)
    await reaches(handle, "waiting")
    async with holding(dsn, HOLDER_LOCK):
        await node.send(INBOX, "k", 1)
        await reaches(handle, "running")
        await nobody_waits(node, db)
    assert await handle.result(20) == [1]


@pytest.mark.parametrize("table", ["bikesched_messages", "bikesched_mailbox_holders", "bikesched_mailbox_cursors"])
async def test_giving_back_a_message_waits_alone(node, dsn, db, table):  # noqa: F811
    taken, go = asyncio.Event(), asyncio.Event()

    async def never_deliver(step):
        taken.set()
        await asyncio.Event().wait()

    @node.handler("fickle")
    async def fickle(job):
        job._run.journal.deliver = never_deliver
        receiving = asyncio.create_task(job.receive("first", INBOX, "k"))
        await go.wait()
        receiving.cancel()

    await node.send(INBOX, "k", 1)
    handle = await node.schedule(fickle)
    await taken.wait()
    await db.execute("DELETE FROM bikesched_mailbox_cursors")
    await db.execute("INSERT INTO bikesched_mailbox_cursors SELECT address, position + 1 FROM bikesched_messages")
    async with holding(dsn, f"SELECT FROM {table} FOR UPDATE"):
        go.set()
        await nobody_waits(node, db)
    await handle.result(20)
    assert await unread(node) == [1]


@pytest.mark.parametrize("cause", ["its parent", "a crash", "start_within"])
async def test_the_cancel_of_a_job_whose_holder_is_locked_waits_alone(node, dsn, db, cause):  # noqa: F811
    read = reader(node)

    @node.handler("parent")
    async def parent(job):
        await job.call("child", read, 1)

    if cause == "its parent":
        above = await node.schedule(parent)
    else:
        await node.send(INBOX, "k", 1, start=read.with_options(1, queue="idle", delay=60, start_within=3600))
    job_id = await until(lambda: db.fetchval("SELECT job_id FROM bikesched_mailbox_holders"))
    if cause == "its parent":
        await reaches(node.job(job_id), "waiting")
    async with holding(dsn, HOLDER_LOCK):
        if cause == "its parent":
            await above.cancel()
        elif cause == "a crash":
            await db.execute(
                """UPDATE bikesched_jobs SET state = 'running', run = 1, node_id = id, wake_at = NULL,
                                             ending = 'cancelled';
                   SET lock_timeout = '5s'; SELECT bikesched_take_back(array_agg(id), '{1}') FROM bikesched_jobs"""
            )
        else:
            await db.execute(
                """UPDATE bikesched_jobs SET start_by = now(), wake_at = now(), changed_in = pg_current_xact_id();
                   SET lock_timeout = '5s'; SELECT bikesched_promote_timers()"""
            )
        await nobody_waits(node, db)
    if cause == "a crash":
        await db.execute("SELECT bikesched_take_back(ARRAY[$1]::uuid[], '{1}')", job_id)
    elif cause == "start_within":
        await db.execute("SELECT bikesched_promote_timers()")
    with pytest.raises(JobCancelled):
        await node.job(job_id).result(20)
