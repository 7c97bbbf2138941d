"""Nodes work off the inbox at the same time, and only those with the same group, key or parent wait for each other."""

import asyncio
from collections import Counter
from contextlib import contextmanager
from uuid import uuid4

import pytest

from bikesched import Job, Mailbox, TypedEvent
from tests.limits.support import results
from tests.neighbours.locking import holding
from tests.support.waiting import until

EVENT = TypedEvent("event", int)
MAILBOX = Mailbox("mailbox", int)
LOCK_KEY = "SELECT bikesched_lock_permits(ARRAY[bikesched_digest($1, $2)])"
LOCK_OF_KEY = "SELECT bikesched_permit_lock(bikesched_digest($1, $2))"
WAITING_FOR_A_LOCK = """SELECT count(*) FROM pg_stat_activity
                        WHERE datname = current_database() AND wait_event = 'advisory'"""


class Overlaps:
    """The most handlers that have run at once, and the payloads in the order of their starts, for each subject."""

    def __init__(self):
        self.running, self.most, self.started = Counter(), Counter(), {}

    @contextmanager
    def counting(self, subject, payload=None):
        self.started.setdefault(subject, []).append(payload)
        self.running[subject] += 1
        self.most[subject] = max(self.most[subject], self.running[subject])
        yield
        self.running[subject] -= 1


async def nothing(job: Job[None]) -> None:
    pass


async def test_four_nodes_grant_no_permit_twice_and_miss_no_wake_up(make_node, db, caplog):
    nodes, seen = [make_node() for _ in range(4)], Overlaps()

    async def counted(job: Job[tuple[str, int]]) -> None:
        with seen.counting(*job.payload):
            await asyncio.sleep(0.002)

    async def parent(job: Job[int]) -> None:
        await job.map("map", "child", [(f"map {job.payload}", n) for n in range(20)], parallelism=3)

    async def waiter(job: Job[int]) -> int:
        first = await job.wait_for_event("event", EVENT, job.payload % 10)
        return first + await job.receive("message", MAILBOX, job.payload)

    for node in nodes:
        node.handler("grouped", group_concurrency=1)(counted)
        for name, handler in {"unique": counted, "child": counted, "parent": parent, "waiter": waiter}.items():
            node.handler(name)(handler)
        await node.start()

    async def one_by_one(name, subject, **options):
        return [await nodes[n % 4].schedule(name, (subject, n), **options) for n in range(12)]

    grouped, unique, parents, waiters, *_ = await asyncio.gather(
        asyncio.gather(*(one_by_one("grouped", f"group {n}", group=n) for n in range(20))),
        asyncio.gather(*(one_by_one("unique", f"key {n % 10}", unique_key=n % 10) for n in range(20))),
        asyncio.gather(*(nodes[n % 4].schedule("parent", n) for n in range(8))),
        asyncio.gather(*(nodes[n % 4].schedule("waiter", n) for n in range(60))),
        *(nodes[n % 3].send(MAILBOX, n, n) for n in range(60)),
    )
    await asyncio.gather(*(nodes[n % 4].publish(EVENT, n, 100 * n) for n in range(10)))
    assert await results(waiters) == [n % 10 * 100 + n for n in range(60)]
    await results([*parents, *(handle for handles in grouped + unique for handle in handles)])

    assert {most for subject, most in seen.most.items() if not subject.startswith("map")} == {1}
    assert max(seen.most[f"map {n}"] for n in range(8)) <= 3
    assert all(seen.started[f"group {n}"] == list(range(12)) for n in range(20))
    assert all(seen.started[f"key {n}"][-1] == 11 for n in range(10))
    await until(lambda: db.fetchval("SELECT NOT EXISTS (SELECT FROM bikesched_inbox)"))
    assert "deadlock" not in caplog.text


async def test_a_group_waits_for_its_own_lock_and_no_other(make_node, producer, db, dsn):
    first, second = make_node(), make_node()
    for node in (first, second):
        node.handler("job", group_concurrency=1)(nothing)
    await first.start()
    assert await db.fetchval(LOCK_OF_KEY, "job", "held") != await db.fetchval(LOCK_OF_KEY, "job", "free")
    async with holding(dsn, LOCK_KEY, "job", "held"):
        held = await producer.schedule("job", group="held")
        await until(lambda: db.fetchval(WAITING_FOR_A_LOCK))
        await second.start()
        await (await producer.schedule("job", group="free")).result(20)
        await (await producer.schedule("job", unique_key="free")).result(20)
        assert (await held.info()).state == "scheduled"
    await held.result(20)


@pytest.mark.parametrize("taken", [1, 1000], ids=["a part of a batch", "a whole batch"])
async def test_entries_that_a_failing_node_had_taken_delay_no_others_and_need_no_poll(
    make_node, producer, db, dsn, taken
):
    node = make_node()
    node.handler("job", group_concurrency=1)(nothing)
    await node.start()  # declares the handler
    await node.stop()
    first = await producer.schedule("job", group="first")
    await db.execute("SELECT bikesched_add_to_inbox('job', NULL, $1)", [uuid4() for _ in range(taken - 1)])
    async with holding(dsn, "SELECT bikesched_process_inbox()"):
        await node.start()
        await (await producer.schedule("job", group="second")).result(20)
    await first.result(20)


async def test_nodes_that_store_the_same_keys_in_opposite_orders_agree_on_the_jobs(make_node, db):
    nodes = [make_node(work=False) for _ in range(2)]
    for node in nodes:
        await node.start()
    keys = range(300)
    forwards, backwards = await asyncio.gather(
        *(
            asyncio.gather(*(node.schedule("job", unique_key=key) for key in order))
            for node, order in zip(nodes, (keys, keys[::-1]), strict=True)
        )
    )
    assert [handle.id for handle in forwards] == [handle.id for handle in reversed(backwards)]
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == len(keys)


async def test_more_keys_than_the_lock_table_holds_take_a_bounded_number_of_locks(producer, db):
    async with db.transaction():
        await db.execute("""SELECT bikesched_lock_permits(array_agg(bikesched_digest('job', n::text)))
                            FROM generate_series(1, 30000) n""")
        held = """SELECT count(*) FROM pg_locks
                  WHERE pid = pg_backend_pid() AND locktype = 'advisory' AND mode = 'ExclusiveLock'"""
        assert await db.fetchval(held) == 2048
