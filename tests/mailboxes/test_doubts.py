"""A message that a job takes just before a crash is neither lost nor given to a second job unasked."""

import asyncio

import pytest

from bikesched import JobFailed, PermanentError, RetryRefused, TypedJob
from tests.mailboxes.support import INBOX, crash_after_take, left_in_doubt, reader, unread
from tests.support.nodes import ONCE, node_of
from tests.support.waiting import until

READ = TypedJob("read", int)


async def in_doubt(client):
    counts = [mailbox.in_doubt for mailbox in (await client.admin.attention()).unread if mailbox.in_doubt]
    messages = [(each.payload, each.taken_by) for each in await client.admin.messages(INBOX, "k") if each.taken_by]
    assert sum(counts) == len(messages)
    return messages


async def delete_expired(node, db):
    await db.execute("UPDATE bikesched_messages SET expires_at = now() - interval '1 hour' WHERE taken_at IS NOT NULL")
    await node_of(node).delete_expired()


async def test_it_outlives_its_job_and_goes_back_to_the_front_when_asked(node, db):
    handle, message_id = await left_in_doubt(node, db)
    for n in (2, 3):
        await node.send(INBOX, "k", n)
    assert await (await node.schedule(reader(node), 1)).result(20) == [2]
    await node.admin.delete(id=handle.id)
    await delete_expired(node, db)
    assert await in_doubt(node) == [("1", handle.id)]

    assert not await node.admin.redeliver(INBOX, "other", id=message_id)
    await node.queue("default").pause()
    assert [await node.admin.redeliver(INBOX, "k", id=message_id, actor="ada") for _ in range(2)] == [True, False]
    assert [message.payload for message in await node.admin.messages(INBOX, "k")] == ["1", "3"]
    assert [entry.action for entry in await node.admin.audit(actor="ada")] == ["redeliver"]
    await node.queue("default").resume()
    await until(lambda: db.fetchval("SELECT true FROM bikesched_jobs WHERE result = '[1]'"))  # its start= holds
    assert await db.fetchval("SELECT count(*) FROM bikesched_doubted_takes") == 0


@pytest.mark.parametrize("first", ["retry", "redeliver"])
async def test_a_retry_and_a_redelivery_exclude_each_other(node, db, first):
    handle, message_id = await left_in_doubt(node, db)
    if first == "retry":
        assert await handle.retry()
        assert not await node.admin.redeliver(INBOX, "k", id=message_id)
        reader(node)
        assert await handle.result(20) == [1]
    else:
        assert await node.admin.redeliver(INBOX, "k", id=message_id)
        with pytest.raises(RetryRefused, match="redelivered"):
            await handle.retry()
    assert await unread(node) == ([] if first == "retry" else [1])
    assert await in_doubt(node) == []


async def test_it_stays_in_doubt_through_a_retry_that_never_runs(node, db):
    handle, _ = await left_in_doubt(node, db)
    await handle.retry(from_step="message-0")
    await handle.cancel()
    assert await in_doubt(node) == [("1", handle.id)]


@pytest.mark.parametrize("how", ["discarded", "past its ttl"])
async def test_it_is_deleted_once_it_is(node, db, how):
    _, message_id = await left_in_doubt(node, db, ttl=3600)
    if how == "discarded":
        assert await node.admin.discard(INBOX, "k", id=message_id) == 1
    else:
        await db.execute("UPDATE bikesched_messages SET ttl_ends_at = now() - interval '1 hour'")
    assert await in_doubt(node) == []
    await delete_expired(node, db)
    for table in ("bikesched_messages", "bikesched_doubted_takes"):
        assert await db.fetchval(f"SELECT count(*) FROM {table}") == 0


@pytest.mark.parametrize("end", ["fails", "times out", "is cancelled"])
@pytest.mark.parametrize("sees_it", [False, True])
async def test_it_is_in_doubt_only_if_the_next_run_ends_before_it_sees_it(node, db, end, sees_it):
    handle = await node.send(INBOX, "k", 1, start=READ.with_options(1))
    await crash_after_take(db, handle)
    assert await in_doubt(node) == []

    @node.handler("read", retry=ONCE, run_timeout=0.3 if end == "times out" else None)
    async def read(job):
        if sees_it:
            await job.receive("message-0", INBOX, "k")
        if end == "fails":
            raise PermanentError("no")
        if end == "is cancelled":
            await handle.cancel()
        await asyncio.Event().wait()

    if end == "fails" and not sees_it:  # a handler that fails short of where the job had got to holds it
        await until(node.admin.held)
        await delete_expired(node, db)
        await handle.cancel()
    await until(lambda: db.fetchval("SELECT ended_at FROM bikesched_jobs"))
    await delete_expired(node, db)
    assert await in_doubt(node) == ([] if sees_it else [("1", handle.id)])


async def test_a_run_that_times_out_during_its_take_gives_the_message_back(node):
    @node.handler("hasty", retry=ONCE)
    async def hasty(job):
        asyncio.get_running_loop().call_soon(job._run._expire)
        await job.receive("message-0", INBOX, "k")

    with pytest.raises(JobFailed, match="run_timeout"):
        await (await node.send(INBOX, "k", 1, start=hasty)).result(20)
    assert await unread(node) == [1]
