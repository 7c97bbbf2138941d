"""While a snapshot stays open no dead index entry is removed. Jobs must not pay for those of earlier jobs."""

import asyncio
import math
import re

import pytest

from bikesched import Bikesched, FixedRate
from bikesched._store.release import function_definitions
from tests.neighbours.locking import holding
from tests.stress.job_kinds import KINDS, open_snapshot, reads_per_job
from tests.support.nodes import node_of, reaches
from tests.support.waiting import until

BOOKMARKS = "SELECT count(*) FROM bikesched_bookmarks"
RECURRENCE_READS = """SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid))::bigint FROM pg_index
                      WHERE indrelid = 'bikesched_recurrences'::regclass"""


async def grow_old(db):
    """Run enough transactions for an open snapshot to count as old."""
    for _ in range(101):
        await db.execute("SELECT pg_current_xact_id()")


@pytest.mark.parametrize("kind", KINDS)
async def test_the_last_thousand_jobs_read_little_more_than_the_first(dsn, db, kind):
    normal = await reads_per_job(dsn, "public", kind, 1000)
    async with open_snapshot(dsn):
        await grow_old(db)
        last = await reads_per_job(dsn, "public", kind, 1000, after=2000)
    assert last <= 3 * normal


@pytest.fixture
async def snapshot(dsn):
    await Bikesched(dsn).migrate()
    async with open_snapshot(dsn):
        yield


async def one_by_one(node, name, **options):
    """Run enough jobs, each in transactions of its own, for the scans to get bookmarks."""
    for _ in range(60):
        await (await node.schedule(name, **options)).result(20)


@pytest.mark.parametrize("options", [{"group": "g"}, {"delay": 0.001}, {"unique_key": "k"}], ids=str)
async def test_a_job_that_commits_behind_a_bookmark_runs(snapshot, node, db, options):
    @node.handler("job", group_concurrency=1)
    async def nothing(job):
        pass

    async with db.transaction():
        late = await node.schedule("job", connection=db, **options)
        await one_by_one(node, "job", **options)
        assert await db.fetchval(BOOKMARKS)
    await late.result(20)


@pytest.mark.parametrize("limit", ["concurrency", "group_concurrency"])
async def test_a_long_job_keeps_its_place_until_its_node_dies(snapshot, make_node, db, limit):
    node, running, most = make_node(), set(), 0

    @node.handler("job", **{limit: 2})
    async def counted(job):
        nonlocal most
        running.add(job.id)
        most = max(most, len(running))
        await asyncio.sleep(job.payload or 0.001)
        running.remove(job.id)

    await node.start()
    long = await node.schedule("job", 3600, group="g")
    await reaches(long, "running")
    await one_by_one(node, "job", group="g")
    for handle in await node.schedule_many("job", [None] * 50, group="g"):
        await handle.result(20)
    assert most == 2 and await db.fetchval(BOOKMARKS)

    # Its node is gone, and the job is recovered as a short one. After that both places must be free.
    await db.execute("UPDATE bikesched_jobs SET node_id = gen_random_uuid(), payload = 'null' WHERE id = $1", long.id)
    await db.execute("SELECT bikesched_recover(NULL)")
    await long.result(20)
    for handle in await node.schedule_many("job", [3600] * 2, group="g"):
        await reaches(handle, "running")


async def test_bookmarks_go_when_the_snapshot_does(dsn, make_node, db):
    node = make_node(retention=2)

    @node.handler("job", group_concurrency=1)
    async def nothing(job):
        pass

    await node.start()
    async with open_snapshot(dsn):
        await one_by_one(node, "job", group="g")
        assert await db.fetchval(BOOKMARKS)
    await until(lambda: db.fetchval(f"SELECT ({BOOKMARKS}) = 0"))


async def test_a_locked_inbox_entry_is_kept_and_does_not_hold_back_the_bookmark(snapshot, dsn, db):
    async def reads_to_process(count):
        await db.execute(
            "SELECT bikesched_add_to_inbox('job', NULL, ARRAY(SELECT gen_random_uuid() FROM generate_series(1, $1)))",
            count,
        )
        async with db.transaction():
            before = await db.fetchval("SELECT bikesched_index_reads('bikesched_inbox_pkey')")
            await db.execute("SELECT bikesched_process_inbox(), bikesched_poll('{}')")
            return await db.fetchval("SELECT bikesched_index_reads('bikesched_inbox_pkey')") - before

    await db.execute("SELECT bikesched_add_to_inbox('job', NULL, ARRAY[gen_random_uuid()])")
    await grow_old(db)
    async with holding(dsn, "SELECT FROM bikesched_inbox FOR UPDATE"):
        reads = [await reads_to_process(count) for count in (500, 1, 1, 1)]
    assert reads[-1] < 30
    await reads_to_process(1)
    assert await db.fetchval("SELECT count(*) FROM bikesched_inbox") == 0


async def test_a_tick_reads_none_of_the_versions_that_earlier_ticks_have_left(snapshot, producer, db):
    async def tick():
        """Returns the entries that it has read from the indexes of the recurrences."""
        async with db.transaction():
            before = await db.fetchval(RECURRENCE_READS)
            [ticked] = await db.fetch("""
                SELECT t.job_id FROM bikesched_due_recurrences('{}', '{}') r, bikesched_tick(
                    NULL, ARRAY[r.id], ARRAY[r.revision], ARRAY[r.next_at], ARRAY[now()], ARRAY[gen_random_uuid()]) t
                WHERE r.id IS NOT NULL""")
            await db.execute("DELETE FROM bikesched_jobs WHERE id = $1", ticked["job_id"])
            await db.execute("SELECT bikesched_end_occurrences('{often}', ARRAY[$1::uuid])", ticked["job_id"])
            return await db.fetchval(RECURRENCE_READS) - before

    await producer.recurring("often").set("job", FixedRate(3600))
    await db.execute("UPDATE bikesched_recurrences SET next_at = now()")
    await grow_old(db)
    reads = [await tick() for _ in range(60)]
    assert 0 < sum(reads[-20:]) <= 1.5 * sum(reads[10:30])


async def test_a_recurrence_that_commits_behind_a_bookmark_ticks(snapshot, node, db):
    ticks = []

    @node.handler("job")
    async def note(job):
        ticks.append(job.payload)

    await grow_old(db)
    async with db.transaction():
        await node.recurring("late").set("job", FixedRate(0.001), "late", connection=db)
        await node.recurring("often").set("job", FixedRate(0.001), "often")
        await until(lambda: db.fetchval(f"{BOOKMARKS} WHERE subject = bikesched_digest(E'\\tticks', '{{}}{{}}')"))
        await node.recurring("often").delete()
    await until(lambda: "late" in ticks)


def test_every_statement_that_gives_a_job_a_timer_or_revives_it_tells_the_bookmarks():
    """A bookmarked scan would never find such a job."""
    updates = re.findall(r"UPDATE bikesched_jobs\b.*?\bSET (.*?)\n +(?:FROM|WHERE)", function_definitions(), re.DOTALL)
    relevant = [update for update in updates if re.search(r"wake_at\)? = (?!NULL)|ended_at = NULL", update)]
    assert len(relevant) >= 4
    assert [update for update in relevant if "changed_in = pg_current_xact_id()" not in update] == []


async def test_retention_rests_while_its_rounds_only_grow_longer(dsn, make_node, db, monkeypatch):
    monkeypatch.setattr("bikesched._node.services.retention.READS_PER_SECOND", 0.01)
    node, count = make_node(retention=0), "SELECT count(*) FROM bikesched_jobs"

    @node.handler("job")
    async def nothing(job):
        pass

    await node.start()
    async with open_snapshot(dsn):
        await grow_old(db)
        await node.schedule("job")
        await until(lambda: db.fetchval(f"SELECT ({count}) = 0"))
        await node_of(node).delete_expired()
        await reaches(await node.schedule("job"), "succeeded")
        await node_of(node).delete_expired()
        assert await db.fetchval(count) == 1
    await until(lambda: db.fetchval(f"SELECT ({count}) = 0"))


async def test_waiters_for_a_limit_read_no_dead_rows_and_wait_for_no_locked_one(snapshot, dsn, db):
    async def claim(queue, hold):
        return await db.fetchval(
            """SELECT bikesched_yield_to_waiters(h, true, ARRAY[lane], ARRAY[key], ARRAY[$2::float8])
               FROM bikesched_handlers h, bikesched_jobs j, bikesched_sort_key(j.priority, j.run_at, j.id) key
               WHERE j.queue = $1""", queue, hold, timeout=20)  # fmt: skip

    async def reads_to_take_turns():
        async with db.transaction():
            before = await db.fetchval("SELECT bikesched_index_reads('bikesched_rivals_pkey')")
            await claim("first", math.inf)
            assert [await claim("second", None), await claim("first", None)] == [[0.01], [None]]
            await claim("second", None)
            return await db.fetchval("SELECT bikesched_index_reads('bikesched_rivals_pkey')") - before

    await db.execute("""SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
        INSERT INTO bikesched_handlers (name, queue, priority, concurrency) VALUES ('job', 'default', 0, 1);
        SELECT bikesched_schedule('job', queue => 'first'), bikesched_schedule('job', queue => 'second')""")
    reads = [await reads_to_take_turns() for _ in range(30)]
    assert 0 < min(reads[-5:]) <= max(reads[:5])
    await claim("first", math.inf)
    async with holding(dsn, "SELECT FROM bikesched_rivals FOR UPDATE"):
        await reads_to_take_turns()
