"""Each message is taken once and in order, through kills, cancels, lost answers and locks.

BIKESCHED_TEST_SEEDS=0:50 runs more seeds.
"""

import asyncio
import os
from contextlib import closing
from random import Random

import asyncpg
import pytest

from bikesched import JobHandle, Mailbox
from tests.mailboxes.support import INBOX, drain, reader, unread
from tests.stress.conversations import IN_DOUBT, talk, violations
from tests.stress.ledger import Ledger
from tests.support.nodes import node_of, reaches
from tests.support.waiting import until

SEEDS = range(*map(int, os.environ.get("BIKESCHED_TEST_SEEDS", "0:1").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
async def test_senders_race_ends_restarts_cancels_and_kills(seed, producer, dsn, db, spawn, tmp_path):
    workers = [spawn("tests.mailboxes.worker", dsn, tmp_path) for _ in range(3)]
    for worker in workers:
        await worker.wait_for_output("ready", 60)
    with closing(Ledger(tmp_path)) as ledger:
        talks = asyncio.gather(
            *(talk(producer, ledger, Random(f"{seed} {key}"), str(key), 15, JobHandle.cancel) for key in range(12))
        )
        for count in sorted(Random(seed).sample(range(30, 250), 2)):
            await until(lambda: len({entry.subject for entry in ledger.read("heard")}) >= count, 60)  # noqa: B023
            busiest = max(workers, key=lambda worker: sum(entry.pid == worker.pid for entry in ledger.read("heard")))
            busiest.kill()
            workers.remove(busiest)
        await asyncio.wait([talks], timeout=40)
        talks.cancel()
        assert list(violations(ledger.read, {row[0] for row in await db.fetch(IN_DOUBT)})) == []
    states = {row[0] for row in await db.fetch("SELECT state FROM bikesched_jobs WHERE ended_at IS NOT NULL")}
    assert states == {"succeeded", "cancelled"}
    assert await db.fetchval("SELECT sum(restarts) FROM bikesched_jobs") > 10
    overlapping = """SELECT count(*) FROM bikesched_jobs a JOIN bikesched_jobs b USING (payload)
                     WHERE a.created_at < b.created_at AND b.created_at < coalesce(a.ended_at, 'infinity')"""
    assert await db.fetchval(overlapping) == 0


@pytest.mark.parametrize("numbered", [False, True], ids=["before the order is stored", "after"])
async def test_a_replay_gives_back_what_a_crashed_run_took_and_did_not_use(make_node, producer, db, numbered):
    node = make_node()

    @node.handler("race")
    async def race(job) -> list[int]:
        loser = asyncio.create_task(job.receive("loser", INBOX, "k"))
        await job.now("winner")
        assert loser.cancel()
        return await drain(job)

    for n in range(3):
        await producer.send(INBOX, "k", n)
    handle = await producer.schedule("race")
    # What a run leaves that dies once both steps are stored.
    await db.execute("UPDATE bikesched_jobs SET run = 1, node_id = id")
    await db.execute(
        """SELECT bikesched_record_steps($1, ARRAY[$1, $1]::uuid[], '{1}', '{winner,loser}', '{now,receive}',
           '{succeeded,waiting}', '{1}', '{1,2}', '{0}', NULL, '{0,0}', ARRAY[NULL, $2])""",
        handle.id,
        '{"events": [["", "inbox", "k", true]]}',
    )
    await db.execute("UPDATE bikesched_steps SET wave = 1 WHERE $1", numbered)
    await db.execute("UPDATE bikesched_jobs SET node_id = NULL, crashes = 1")
    assert len(await producer.admin.messages(INBOX, "k")) == 2
    await node.start()
    assert await handle.result(20) == [0, 1, 2]


async def test_a_send_whose_answer_is_lost_is_taken_once(node, make_node, proxy):
    sender, start = make_node(proxy.dsn, work=False), reader(node).with_options(1)
    await sender.start()
    await sender.send(INBOX, "other", 0)
    proxy.drop_next_answer(b"424242")
    handle = await sender.send(INBOX, "k", 424242, start=start)
    assert (proxy.answers_dropped, handle.created) == (1, True)
    assert await handle.result(20) == [424242]
    assert await unread(node) == []


async def test_a_take_whose_answer_is_lost_takes_no_second_message(make_node, proxy, producer):
    node = make_node(proxy.dsn)
    read = reader(node)
    for n in range(3):
        await producer.send(INBOX, "k", n)
    await node.start()
    proxy.drop_next_answer(b"message-1")
    assert await (await producer.schedule(read, 2)).result(20) == [0, 1]
    assert proxy.answers_dropped == 1
    assert await unread(node) == [2]


async def test_a_locked_message_is_not_overtaken_and_delays_no_other_key(node, dsn):
    for n, key in enumerate(["k", "k", "other"]):
        await node.send(INBOX, key, n)
    operator = await asyncpg.connect(dsn)
    try:
        await operator.execute("BEGIN; SELECT FROM bikesched_messages WHERE payload = '0' FOR UPDATE")
        handle = await node.schedule(reader(node), 2)
        await reaches(handle, "running")
        assert await unread(node, "other") == [2]
    finally:
        await operator.close()
    assert await handle.result(20) == [0, 1]


async def test_large_messages_that_exceed_one_batch_all_arrive(node):
    large = Mailbox("large", str)

    @node.handler("weigh")
    async def weigh(job) -> int:
        return len(await job.receive("large", large, job.payload, timeout=0))

    for key in range(4):
        await node.send(large, key, "x" * 5_000_000)
    assert [await handle.result(20) for handle in await node.schedule_many(weigh, range(4))] == [5_000_000] * 4


async def test_a_wait_that_lingered_keeps_its_deadline(node):
    @node.handler("patient")
    async def patient(job):
        await job.receive("first", INBOX, "k")
        await job.receive("second", INBOX, "k", timeout=3600)

    await until(lambda: node_of(node).listener.receiving)
    first, second = (await reaches(await node.send(INBOX, "k", 1, start=patient), "waiting")).steps
    assert (second.wake_at - second.started_at).total_seconds() == pytest.approx(3600, abs=0.01)
    assert (second.started_at - first.ended_at).total_seconds() < 1


async def test_a_lively_conversation_stays_in_one_run_and_lends_its_slot(make_node, db, monkeypatch):
    monkeypatch.setattr("bikesched._run.receivers.LINGER", 60)
    node, heard = make_node(slots=1), asyncio.Queue()

    @node.handler("chat")
    async def chat(job):
        for turn in range(10):
            heard.put_nowait(await job.receive(f"turn-{turn}", INBOX, "k"))

    other = reader(node)
    await node.start()
    await until(lambda: node_of(node).listener.receiving)
    for n in range(3):
        handle = await node.send(INBOX, "k", n, start=chat)
        assert await heard.get() == n
        await (await node.schedule(other, 0)).result(20)
    assert await db.fetchval("SELECT run FROM bikesched_jobs WHERE id = $1", handle.id) == 1
    await node.queue("default").pause()
    await reaches(handle, "waiting")
