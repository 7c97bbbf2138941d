"""Switching encryption on, and retiring a key."""

import asyncio
import itertools
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from bikesched import Encrypted, Job, Mailbox, Reencryption, Stream, UsageError, current_step
from tests.secrets.everything import assert_all_is_readable, declare, fill
from tests.secrets.support import CANARY, NEW, NEW_ID, OLD, OLD_ID, dump_of, tables_with
from tests.support.nodes import ONCE, reaches
from tests.support.waiting import until

HOLDING_VALUES = {
    "actions", "audit", "event_payloads", "events", "history", "jobs", "messages", "recurrences", "step_attempts",
    "steps", "stream_items",
}  # fmt: skip


async def rotate(make_node, keys=(NEW, OLD)):
    async with make_node(serializer=Encrypted(keys), work=False) as node:
        return await node.admin.reencrypt()


@pytest.mark.parametrize(("serializer", "trace"), [(Encrypted(OLD), OLD_ID), (None, CANARY)], ids=["old key", "plain"])
async def test_every_column_is_rewritten(make_node, db, dsn, serializer, trace):
    jobs = await fill(make_node, serializer=serializer)
    await jobs.node.stop()
    assert tables_with(trace, await dump_of(db, dsn)) == HOLDING_VALUES
    assert (result := await rotate(make_node)).done
    assert result.rewritten > 30
    assert tables_with(trace, await dump_of(db, dsn)) == set()
    assert await rotate(make_node) == Reencryption(0, 0, ())
    node = make_node(serializer=Encrypted(NEW))
    declare(node, changed=True)
    await node.start()
    await assert_all_is_readable(node, jobs)


async def test_it_reads_what_was_stored_unencrypted(make_node, db):
    jobs = await fill(make_node)
    await jobs.node.stop()
    node = make_node(serializer=Encrypted(NEW))
    declare(node, changed=True)
    await node.start()
    await assert_all_is_readable(node, jobs)
    assert await node.job(await db.fetchval("""SELECT bikesched_schedule('child', '"x"')""")).result(30) == CANARY


async def test_a_key_is_rotated_under_load(make_node, db, dsn):
    inbox, tokens, calls = Mailbox("inbox", int), Stream("tokens", int), []

    async def double(number: int) -> int:
        calls.append(number)
        current_step().emit(tokens, number)
        return 2 * number

    async def child(job: Job[int]) -> int:
        return job.payload

    async def parent(job: Job[int]) -> int:
        total = await job.step("double", double, job.payload) + await job.call("call", "child", job.payload)
        return total + await job.receive("receive", inbox, job.payload)

    async def started(*keys):
        node = make_node(serializer=Encrypted(keys), shutdown_timeout=30)
        node.handler("parent", retry=ONCE)(parent)
        node.handler("child", retry=ONCE)(child)
        await node.start()
        return node

    async def load():
        for number in itertools.count():
            ids.append((await nodes[-1].schedule("parent", number)).id)
            if number % 2:
                await nodes[-1].send(inbox, number, number)
            if stopping.is_set():
                return

    async def more_load():
        count = len(ids)
        await until(lambda: len(ids) > count + 30)

    nodes, ids, stopping = [await started(OLD)], [], asyncio.Event()
    loading = asyncio.create_task(load())
    await more_load()
    nodes.append(await started(NEW, OLD))  # the first node has to leave the new jobs to this one
    await more_load()
    await nodes[0].stop()

    async def is_done():
        return (await nodes[1].admin.reencrypt()).done

    await until(is_done)
    nodes.append(last := await started(NEW))
    await more_load()
    await nodes[1].stop()
    stopping.set()
    await loading
    assert tables_with(OLD_ID, await dump_of(db, dsn)) == set()
    await asyncio.gather(*(last.send(inbox, number, number) for number in range(0, len(ids), 2)))
    assert await asyncio.gather(*(last.job(id).result(60) for id in ids)) == [4 * n for n in range(len(ids))]
    assert sorted(calls) == list(range(len(ids)))
    assert await last.job(ids[1]).latest(tokens) == 1


async def test_it_says_what_is_left(make_node, producer, db):
    async with make_node(serializer=Encrypted(OLD), work=False) as old:
        locked, *_ = await old.schedule_many("job", range(600))
    with pytest.raises(UsageError, match="needs serializer=Encrypted"):
        await producer.admin.reencrypt()
    assert await rotate(make_node, NEW) == Reencryption(0, 600, (OLD_ID,))
    async with db.transaction():
        await db.execute("SELECT FROM bikesched_jobs WHERE id = $1 FOR UPDATE", locked.id)
        result = await rotate(make_node)
        assert (result.rewritten, result.done) == (599, False)
    assert await rotate(make_node) == Reencryption(1, 0, ())
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE strpos(payload, $1) > 0", NEW_ID) == 600


async def test_the_outcomes_that_a_stopped_node_has_parked_are_rewritten(make_node, db, dsn):
    node, release = make_node(serializer=Encrypted(OLD), shutdown_timeout=0.3), asyncio.Event()

    @node.handler("job", retry=ONCE)
    async def handler(job: Job[bool]) -> str:
        await release.wait()
        if job.payload:
            raise ValueError(CANARY)
        return CANARY

    await node.start()
    ids = [(await reaches(handle, "running")).id for handle in await node.schedule_many("job", [False, True])]
    async with db.transaction():
        await db.execute("SELECT FROM bikesched_jobs FOR UPDATE")
        release.set()
        await node.stop()
    assert await db.fetchval("SELECT count(*) FROM bikesched_parked_outcomes") == 2
    assert (await rotate(make_node)).done
    assert tables_with(OLD_ID, await dump_of(db, dsn)) == set()
    await (last := make_node(serializer=Encrypted(NEW))).start()
    assert await last.job(ids[0]).result(30) == (await reaches(last.job(ids[1]), "failed")).error.message == CANARY


class Order(BaseModel):
    id: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize("serializer", [Encrypted(OLD), None], ids=["old key", "plain"])
async def test_recorded_defaults_stay(make_node, serializer):
    seen = []

    async def order(job: Job[Order]) -> None:
        seen.append(job.payload.id)
        await job.wait_for_event("wait", "go", "key")

    first, second = make_node(serializer=serializer), make_node(serializer=Encrypted(NEW))
    async with first:
        handle = await first.schedule("order", {})
        first.handler("order")(order)
        await reaches(handle, "waiting")
    assert (await rotate(make_node, [between := Encrypted.generate_key(), OLD])).done
    assert (await rotate(make_node, [NEW, between])).done
    second.handler("order")(order)
    await second.start()
    await second.publish("go", "key")
    await second.job(handle.id).result(30)
    assert seen == [seen[0]] * 2


async def test_rewriting_a_long_stream_looks_each_item_up_by_its_key(producer, db):
    await db.execute(
        """
        INSERT INTO bikesched_stream_items (job_id, stream, position, at, count, step, items)
        SELECT $1, 's', n, now(), 1, 'a', '1' FROM generate_series(1, 2000) n
        """,
        uuid4(),
    )
    blocks = "SELECT pg_stat_get_xact_blocks_fetched('bikesched_stream_items_pkey'::regclass)"
    async with db.transaction():
        before = await db.fetchval(blocks)
        rewritten = await db.fetchval(
            """
            SELECT bikesched_rewrite_values(c.number, array_agg(v.key), array_agg(sha256('1')), array_agg('2'::text))
            FROM bikesched_value_columns() c, bikesched_values_to_rewrite(c.number, '$', NULL, 100) v
            WHERE c.form = 'items' GROUP BY c.number
            """
        )
        read = await db.fetchval(blocks) - before
    assert rewritten == 100
    assert read < 1200
