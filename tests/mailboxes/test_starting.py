"""`send(start=)`: one live job for each mailbox and key, its successors, and retries by hand."""

import asyncio
from datetime import timedelta

import asyncpg
import pytest

from bikesched import InvalidArgument, MailboxFull, PermanentError, RetryRefused, SerializationError, TypedJob
from tests.mailboxes.support import INBOX, drain, reader, unread
from tests.support.nodes import node_of, reaches
from tests.support.waiting import until


@pytest.fixture
async def caller(dsn):
    connection = await asyncpg.connect(dsn)
    yield connection
    await connection.close()


async def results(node, name="read"):
    """Those of all jobs of the name, oldest first."""
    jobs = sorted((await node.admin.jobs(name=name)).items, key=lambda job: job.id)
    return [await node.job(job.id).result(20) for job in jobs]


async def test_senders_on_several_nodes_start_one_job(node, producer):
    start = reader(node).with_options(20, reference="chat-1", group="tenant")
    handles = await asyncio.gather(*((node, producer)[n % 2].send(INBOX, "k", n, start=start) for n in range(20)))
    assert len({handle.id for handle in handles}) == sum(handle.created for handle in handles) == 1
    assert sorted(await handles[0].result(20)) == list(range(20))
    info = await handles[0].info()
    assert (info.reference, info.group) == ("chat-1", "tenant")


async def test_a_job_that_waits_for_the_mailbox_holds_it(node):
    read = reader(node)
    handle = await node.schedule(read, 1)
    await reaches(handle, "waiting")
    held = await node.send(INBOX, "k", 1, start=read.with_options(1))
    assert (held.id, held.created) == (handle.id, False)


async def test_the_oldest_unread_message_with_start_starts_each_successor(app, harness):
    read = reader(app)
    await app.queue("default").pause()
    for n, count in enumerate([1, None, 3, 9, 1]):
        await app.send(INBOX, "k", n, start=count and read.with_options(count))
    await app.queue("default").resume()
    await harness.settle()
    assert await results(app) == [[0], [1, 2, 3], [4]]


async def test_a_job_that_takes_nothing_has_no_successor(app, harness):
    await app.send(INBOX, "k", 1, start=reader(app).with_options(0))
    await harness.settle()
    assert await results(app) == [[]]
    assert await unread(app) == [1]


@pytest.mark.parametrize("began", ["scheduled", "by a message that expires"])
async def test_a_message_for_a_job_that_has_given_up_waiting_starts_its_successor(app, harness, began):
    @app.handler("impatient")
    async def impatient(job) -> list[int]:
        taken = await drain(job)
        await job.sleep("goodbye", 60)
        return taken

    if began == "scheduled":
        first = await app.schedule(impatient, delay=10)
    else:
        first = await app.send(INBOX, "k", 1, ttl=5, start=impatient.with_options(None, delay=10))
    await harness.advance(10)
    assert (await app.send(INBOX, "k", 2, start=impatient)).id == first.id
    await harness.advance(120)
    assert await results(app, "impatient") == [[], [2]]


@pytest.mark.parametrize("end", ["succeeds", "is cancelled"])
async def test_a_message_that_commits_after_its_holder_has_ended_starts_a_job(app, harness, caller, end):
    start = reader(app).with_options(2)
    first = await app.send(INBOX, "k", 0, start=start)
    await harness.settle()
    async with caller.transaction():
        held = await app.send(INBOX, "k", 9, start=reader(app, "late").with_options(1), connection=caller)
        await (app.send(INBOX, "k", 1) if end == "succeeds" else first.cancel())
        await harness.settle()
        assert held.id == first.id
        assert (await first.info()).state.ended
    await harness.settle()
    assert await results(app, "late") == [[9]]


async def test_an_open_transaction_delays_only_a_sender_that_would_start_the_same_job(node, caller):
    read = reader(node)
    transaction = caller.transaction()
    await transaction.start()
    rolled_back = await node.send(INBOX, "k", 0, start=read.with_options(2), connection=caller)
    blocked = asyncio.create_task(node.send(INBOX, "k", 2, start=read.with_options(2)))
    await node.send(INBOX, "k", 1)
    assert not blocked.done()
    await transaction.rollback()
    handle = await blocked
    assert handle.id != rolled_back.id
    assert await handle.result(20) == [1, 2]


async def test_a_message_that_commits_late_is_not_passed_by_the_cursor(node, caller):
    handle = await node.schedule(reader(node), 402)
    async with caller.transaction():
        await node.send(INBOX, "k", -1, connection=caller)
        await asyncio.gather(*(node.send(INBOX, "k", n) for n in range(400)))
        await until(lambda: _has_steps(handle, 401))
    await node.send(INBOX, "k", 400)
    assert await handle.result(20) == [*range(400), -1, 400]


async def _has_steps(handle, count):
    return len((await handle.info()).steps) >= count


async def test_a_message_for_a_job_that_is_being_undone_starts_its_successor(app, harness):
    undoing, undone = asyncio.Event(), asyncio.Event()

    async def undo(_):
        undoing.set()
        await undone.wait()

    @app.handler("saga")
    async def saga(job):
        await job.step("book", int, compensate=undo)
        await job.sleep("wait", 60)

    first = await app.send(INBOX, "k", 1, start=saga)
    await harness.settle()
    await first.cancel()
    await undoing.wait()
    await app.send(INBOX, "k", 2, start=reader(app).with_options(2))
    undone.set()
    await harness.settle()
    assert await results(app) == [[1, 2]]


async def test_retry_refuses_once_the_mailbox_has_gone_to_a_later_job(app, harness):
    @app.handler("broken")
    async def broken(job):
        await job.receive("first", INBOX, "k")
        raise PermanentError("no")

    first = await app.send(INBOX, "k", 1, start=broken)
    await harness.settle()
    later = await app.send(INBOX, "k", 2, start=reader(app).with_options(1, delay=60))
    with pytest.raises(RetryRefused, match="another job holds its mailbox"):
        await first.retry()
    await later.cancel()
    await app.queue("default").pause()
    assert await first.retry()
    assert (await app.send(INBOX, "k", 3, start=broken)).id == first.id
    with pytest.raises(RetryRefused, match="another job holds its mailbox"):
        await later.retry()
    await app.queue("default").resume()
    await harness.settle()
    assert await later.retry()
    await harness.settle()
    await app.admin.delete(id=later.id)
    with pytest.raises(RetryRefused, match="a later job has taken"):
        await first.retry()


async def test_a_retried_job_is_woken_by_the_next_message(app, harness):
    handle = await app.send(INBOX, "k", 1, start=reader(app).with_options(2))
    await harness.settle()
    await handle.cancel()
    assert await handle.retry()
    await harness.settle()
    await app.send(INBOX, "k", 2)
    assert await handle.result(20) == [1, 2]


async def test_an_idempotency_key_outlives_the_taking_by_the_retention(make_node, caller):
    node = make_node(retention=3600)
    start = reader(node).with_options(1)
    await node.start()
    first = await node.send(INBOX, "k", 1, start=start, idempotency_key="one")
    await first.result(20)

    async def age(interval):
        await caller.execute(
            "UPDATE bikesched_messages SET taken_at = taken_at - $1::interval, expires_at = expires_at - $1", interval
        )
        await node_of(node).delete_expired()

    await age(timedelta(minutes=59))
    again = await node.send(INBOX, "k", 2, start=start, idempotency_key="one")
    assert (again.id, again.created) == (first.id, False)
    await age(timedelta(minutes=2))
    assert await (await node.send(INBOX, "k", 3, start=start, idempotency_key="one")).result(20) == [3]


async def test_a_message_waits_for_its_ttl_or_for_as_long_as_its_mailbox_is_held(app, harness):
    holder = await app.send(INBOX, "k", 1, start=reader(app).with_options(2, delay=timedelta(days=200)))
    await app.send(INBOX, "k", 2, ttl=timedelta(days=100))
    await app.send(INBOX, "k", 3)
    await app.send(INBOX, "unheld", 4)
    await harness.advance(timedelta(days=199))
    assert await unread(app, "unheld") == []
    await node_of(app).delete_expired()
    await harness.advance(timedelta(days=1))
    assert await holder.result(20) == [1, 3]


async def test_the_sql_function_sends_and_starts(node, caller):
    reader(node)
    send = "SELECT bikesched_send('inbox', 'k', $1::text, idempotency_key => $1, start => 'read', start_payload => '2')"
    job_ids = {await caller.fetchval(send, text) for text in ("1", "1", "2")}
    assert [await node.job(job_id).result(20) for job_id in job_ids] == [[1, 2]]
    with pytest.raises(asyncpg.InvalidParameterValueError, match="key must have 1 to"):
        await caller.execute("SELECT bikesched_send('inbox', '')")


async def test_bad_messages_are_refused_and_nothing_is_stored(make_node):
    node = make_node(max_payload=100)
    await node.start()
    job = TypedJob("read", int)
    with pytest.raises(SerializationError, match="the message for mailbox 'inbox'"):
        await node.send(INBOX, "k", "seven")
    with pytest.raises(SerializationError, match="100"):
        await node.send("inbox", "k", "x" * 200)
    with pytest.raises(SerializationError, match="the payload of job 'read'"):
        await node.send(INBOX, "k", 1, start=job.with_options("one"))
    for options in ({"start": "read"}, {"start": job.with_options(1, unique_key="u")}, {"ttl": 0}, {"delay": 1}):
        with pytest.raises(InvalidArgument, match=next(iter(options))):
            await node.send(INBOX, "k", 1, **options)
    assert await unread(node) == []


async def test_a_full_mailbox_refuses_and_blocks_no_other_key(node, caller):
    first = await node.send(INBOX, "k", 0, idempotency_key="first")
    await caller.execute(
        """INSERT INTO bikesched_messages (id, ordinal, sent_at, ttl_ends_at, has_ttl, address, mailbox, key, payload)
           SELECT gen_random_uuid(), n, sent_at, ttl_ends_at, has_ttl, address, mailbox, key, payload
           FROM bikesched_messages, generate_series(2, 99999) n"""
    )
    answers = await asyncio.gather(*(node.send(INBOX, key, 1) for key in ("k", "k", "other")), return_exceptions=True)
    assert [type(answer) is MailboxFull for answer in answers] == [False, True, False]
    assert await node.send(INBOX, "k", 0, idempotency_key="first") == first
    async with caller.transaction():  # a batch of refusals counts the mailbox once, so other keys do not wait long
        await caller.execute(
            """SELECT bikesched_insert_messages(
                   false, NULL, NULL, array_agg(gen_random_uuid()), array_agg(text 'inbox'), array_agg(text 'k'),
                   array_agg(text '1'), NULL, NULL, NULL, NULL, NULL) FROM generate_series(1, 20)"""
        )
        read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'bikesched_messages'"
        assert 100_000 <= await caller.fetchval(read) < 500_000
    with pytest.raises(asyncpg.ProgramLimitExceededError, match="is full"):
        await caller.execute("SELECT bikesched_send('inbox', 'k', 1)")
    await (await node.schedule(reader(node), 1)).result(20)
    await node.send(INBOX, "k", 1)
