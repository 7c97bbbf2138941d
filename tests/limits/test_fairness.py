"""With fair=True, groups take turns."""

import asyncio
from collections import Counter

import pytest

from bikesched import Rate, Retry, TypedJob, WrongType
from tests.limits.support import Gated, results, with_witness
from tests.support.waiting import until

TURNS = "SELECT count(*) FROM bikesched_turns"
SETTLED = """SELECT NOT EXISTS (SELECT FROM bikesched_inbox) AND NOT EXISTS (SELECT FROM bikesched_regroupings)
                    AND NOT EXISTS (SELECT FROM bikesched_jobs WHERE wake_at <= now())"""


class Tenants:
    """A node with one slot, which starts no job before `order` is called. Each payload is its job's label."""

    def __init__(self, make_node, db, slots=1, **options):
        self.node, self.db, self.started = make_node(slots=slots, poll_interval=3600), db, []
        self.node.handler("job", **{"fair": True, **options})(self.note)
        self.node.handler("other")(self.note)
        self.settle = with_witness(self.node)

    async def note(self, job):
        self.started.append(job.payload)

    async def start(self):
        await self.node.start()
        await self.node.queue("default").pause()
        return self

    async def add(self, label, count, name="job", **options):
        group = None if label == "-" else label
        return await self.node.schedule_many(name, [label] * count, **{"group": group, **options})

    async def order(self, count):
        await until(lambda: self.db.fetchval(SETTLED))
        await self.settle()  # the node has then been notified of all the jobs
        await self.node.queue("default").resume()
        await until(lambda: len(self.started) >= count)
        return "".join(self.started[:count])


@pytest.fixture
def tenants(make_node, db):
    return lambda **options: Tenants(make_node, db, **options).start()


def rounds(order, size):
    return ["".join(sorted(order[n : n + size])) for n in range(0, len(order), size)]


async def test_groups_take_turns_and_jobs_with_no_group_are_one(tenants, db):
    fair = await tenants()
    for label, count in {"a": 6, "-": 4, "b": 2}.items():
        await fair.add(label, count)
    assert await fair.order(12) == "ab-ab-a-a-aa"
    await until(lambda: db.fetchval(f"SELECT ({TURNS}) = 0"))


async def test_a_group_gains_nothing_by_scheduling_one_by_one_or_by_sql(tenants, db, make_node):
    fair, producer = await tenants(), make_node(work=False)
    await producer.start()
    for _ in range(20):
        await producer.schedule("job", "a", group="a")
    assert await db.fetchval(TURNS) < 10
    await db.execute("""SELECT bikesched_schedule('job', '"b"', group_key => 'b') FROM generate_series(1, 5)""")
    await fair.add("c", 5)
    assert rounds(await fair.order(15), 3) == ["abc"] * 5


@pytest.mark.parametrize(
    "limit",
    [{"concurrency": 1}, {"group_concurrency": 2}, {"rate": Rate(2, 0.02)}, {"group_rate": Rate(99)}, {"slots": 1}],
    ids=lambda limit: min(limit),
)
async def test_turns_combine_with_each_limit(tenants, limit):
    fair = await tenants(**limit)
    for label in "abc":
        await fair.add(label, 6)
    order = await fair.order(18)
    assert Counter(order) == dict.fromkeys("abc", 6) and set(order[:3]) == set("abc")
    assert max(Counter(order[:9]).values()) <= 4


@pytest.mark.parametrize("priorities", [(1, 0, -1), (500, 300, 200)])
async def test_priority_comes_before_turns(tenants, priorities):
    fair = await tenants()
    high, middle, low = priorities
    await fair.add("c", 2, priority=low)
    await fair.add("-", 2, priority=low)
    await fair.add("o", 2, "other", priority=middle)
    await fair.add("a", 2, priority=high)
    await fair.add("b", 2, priority=high)
    assert await fair.order(10) == "ababooc-c-"


@pytest.mark.parametrize("names", [("job", "other"), ("other", "job")])
async def test_fair_jobs_take_turns_with_other_names(tenants, names):
    fair = await tenants()
    for name in names:
        await fair.add(name[0], 5, name)
    assert rounds(await fair.order(10), 2) == ["jo"] * 5


async def test_retried_and_resumed_jobs_use_their_groups_turns(tenants, db):
    fair = await tenants()

    @fair.node.handler("twice", fair=True, retry=Retry(attempts=2, delay=3600))
    async def twice(job):
        fair.started.append(job.payload)
        if job.payload == "r" and job.attempt == 1:
            raise ValueError("not yet")
        if job.payload == "w":
            await job.wait_for_event("go", "go", "key")

    await fair.add("r", 4, "twice")
    await fair.add("w", 4, "twice")
    await fair.order(8)
    await until(lambda: db.fetchval("SELECT count(wake_at) = 4 AND count(awaiting) = 4 FROM bikesched_jobs"))
    await fair.node.queue("default").pause()
    fair.started.clear()
    await db.execute("SELECT bikesched_enqueue(array_agg(id), array_agg(now())) FROM bikesched_jobs WHERE attempt = 2")
    await fair.node.publish("go", "key")
    await fair.node.schedule_many("twice", ["R"] * 4, group="r")
    await fair.add("n", 4, "twice")
    assert rounds(await fair.order(16), 3)[:4] == ["nrw"] * 4


async def test_a_group_that_returns_or_has_cancelled_a_backlog_neither_gains_nor_loses(tenants, db):
    fair = await tenants()
    await fair.add("a", 20)
    await fair.order(20)
    await fair.node.queue("default").pause()
    fair.started.clear()
    await fair.add("c", 300)
    await fair.node.schedule_many("job", [_own_group(n) for n in range(700)])
    assert await fair.node.admin.cancel(name="job", state="scheduled") == 1000
    for label in "abc":
        await fair.add(label, 3)
    assert rounds(await fair.order(9), 3) == ["abc"] * 3


def _own_group(n):
    return TypedJob("job").with_options(str(n), group=n)


async def test_no_group_gets_a_second_turn_before_all_have_had_one_across_nodes(tenants, make_node):
    fair = await tenants(slots=10)
    second = make_node(slots=10)
    second.handler("job", fair=True)(fair.note)
    await second.start()
    handles = await fair.node.schedule_many("job", [_own_group(n // 3) for n in range(900)])
    await fair.order(900)
    # The jobs of one claim have the same started_at, and get their slots in turn.
    infos = await fair.db.fetch("""SELECT group_key FROM bikesched_jobs WHERE name = 'job'
                                   ORDER BY started_at, rank() OVER (PARTITION BY group_key ORDER BY started_at, id)""")
    assert len(handles) == 900 and len({row["group_key"] for row in infos[:300]}) == 300


async def test_one_group_alone_fills_all_slots_and_a_newcomer_gets_one_of_the_next(make_node):
    node = make_node(slots=8)
    gated = Gated(node, fair=True)
    await node.start()
    await node.schedule_many("job", ["a"] * 100, group="a")
    await gated.has_started(8)
    await node.schedule("job", "b", group="b")
    gated.release(2)
    assert "b" in await gated.has_started(10)
    gated.release()


@pytest.mark.parametrize(("fair", "order"), [(True, ["ab"] * 3), (False, ["aa", "ab", "bb"])], ids=["on", "off"])
async def test_a_backlog_follows_when_fairness_is_switched(tenants, fair, order):
    before = await tenants(fair=not fair)
    for label in "ab":
        await before.add(label, 3)
    await until(lambda: before.db.fetchval(SETTLED))
    await before.node.stop()
    assert rounds(await (await tenants(fair=fair)).order(6), 2) == order


async def test_a_group_behind_a_large_backlog_is_in_line_before_that_has_been_moved(tenants, db):
    before = await tenants(fair=False)
    await before.add("a", 2500)
    await before.add("b", 1)
    await until(lambda: db.fetchval(SETTLED))
    await before.node.stop()
    await db.execute("""SELECT bikesched_declare_handlers(jsonb_build_array(to_jsonb(h) || '{"fair": true}')::text)
                        FROM bikesched_handlers h WHERE name = 'job'""")
    assert await db.fetchval("SELECT count(DISTINCT group_digest) FROM bikesched_turns") == 2
    assert await db.fetchval("SELECT count(*) FROM bikesched_regroupings") == 1


async def test_of_a_crowd_that_waits_for_permits_each_group_gets_one_before_any_gets_two(tenants, db):
    await (await tenants()).node.stop()
    await db.execute("SELECT bikesched_schedule('job', group_key => (n / 2)::text) FROM generate_series(0, 599) n")
    await db.execute("SELECT bikesched_process_inbox(300)")
    due = await db.fetchrow("SELECT count(*), count(DISTINCT group_key) FROM bikesched_jobs WHERE lane IS NOT NULL")
    assert tuple(due) == (150, 150)


async def test_a_concurrency_is_shared_with_a_queue_that_another_node_works(make_node):
    nodes, started = [make_node(queues=[queue]) for queue in "xy"], []

    async def note(job):
        started.append(job.payload)
        await asyncio.sleep(0.01)

    for node in nodes:
        node.handler("job", fair=True, concurrency=1)(note)
        await node.start()
    await nodes[0].schedule_many("job", ["x"] * 2000, group="x", queue="x")
    await results(await nodes[0].schedule_many("job", ["y"] * 3, group="y", queue="y"))
    assert len(started) < 1000


async def test_a_node_whose_handler_is_not_fair_follows_one_that_started_later(tenants):
    old, new = await tenants(fair=False), await tenants()
    await new.node.stop()
    for label in "ab":
        await old.add(label, 3)
    assert await old.order(6) == "ababab"


async def test_a_flood_of_delayed_jobs_does_not_keep_back_another_groups_timer(tenants, db):
    fair = await tenants()
    await fair.node.stop()
    add = "SELECT bikesched_schedule('job', group_key => $1, delay => $2::text::interval) FROM generate_series(1, $3)"
    await db.execute(add, "a", "1 ms", 300)
    await db.execute(add, "b", "1 ms", 1)
    await asyncio.sleep(0.002)
    first = await db.fetchrow("SELECT * FROM bikesched_promote_timers(100)")
    await db.execute("SELECT bikesched_promote_timers(100, $1, ARRAY[$2])", first["reached"], first["crowded"])
    timers = await db.fetch("SELECT group_key, count(wake_at) FROM bikesched_jobs GROUP BY 1")
    assert dict(timers) == {"a": 200, "b": 0}


async def test_a_locked_job_holds_up_only_itself(tenants, db):
    fair = await tenants()
    [locked] = await fair.add("a", 1)
    await fair.add("b", 3)
    async with db.transaction():
        await db.execute("SELECT FROM bikesched_jobs WHERE id = $1 FOR UPDATE", locked.id)
        assert await fair.order(3) == "bbb"
    await locked.result(20)


async def test_a_group_limit_binds_jobs_that_were_stored_without_a_permit_as_it_was_declared(make_node, db):
    node = make_node()
    gated = Gated(node, fair=True)
    await node.start()
    await node.queue("default").pause()
    handles = await node.schedule_many("job", range(5), group="g")
    await db.execute("UPDATE bikesched_handlers SET group_concurrency = 1")  # as if its pass had not seen them
    await node.queue("default").resume()
    await gated.has_started(1)
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE gate = 'group'") == 4
    gated.release()
    await results(handles)
    assert (gated.started, gated.most) == ([0, 1, 2, 3, 4], 1)


async def test_a_job_that_began_before_a_group_limit_holds_a_permit_and_passes_it_on(make_node, db):
    gated = Gated(old := make_node(), fair=True)
    await old.start()
    # As an old snapshot would leave it: a bookmark by which no job of the group holds a permit.
    await db.execute("""
        INSERT INTO bikesched_bookmarks (subject, server_started_at, unseen_from, unseen, job_ids)
        SELECT subject, pg_postmaster_start_time(), pg_current_xact_id(), '{}', '{}'
        FROM unnest(ARRAY[bikesched_digest('job', 'g')]) subject""")
    handles = [await old.schedule("job", 1, group="g")]
    await gated.has_started(1)
    Gated(new := make_node(queues=["none"]), fair=True, group_concurrency=1)
    async with new:
        holders = (
            "SELECT count(*) FROM bikesched_permit_holders(bikesched_group_bookmark(bikesched_digest('job', 'g')))"
        )
        assert await db.fetchval(holders) == 1
        handles.append(await new.schedule("job", 2, group="g"))
        await until(lambda: db.fetchval(SETTLED))
        gated.release()
        await results(handles)
    assert (gated.started, gated.most) == ([1, 2], 1)


async def test_retention_deletes_idle_turns_and_restores_lost_ones(tenants, db):
    fair = await tenants()
    for handle in await fair.add("a", 2):
        await handle.cancel()
    await fair.add("b", 2)
    await fair.add("c", 2)
    await db.execute("UPDATE bikesched_jobs SET run_at = run_at - interval '1 day' WHERE group_key = 'b'")
    await db.execute(
        "UPDATE bikesched_turns SET changed_in = '999999999999' WHERE group_digest = bikesched_digest('job', 'c')"
    )
    await db.execute("SELECT bikesched_expire_rest()")
    assert not await db.fetchval(f"{TURNS} WHERE group_digest = bikesched_digest('job', 'a')")
    assert rounds(await fair.order(4), 2) == ["bc"] * 2


async def test_admin_counts_the_jobs_that_wait_for_turns(tenants):
    fair = await tenants()
    for label in "ab-":
        await fair.add(label, 2)
    queue = (await fair.node.admin.queues())[0]
    assert queue.due == 6 and queue.oldest_due_age is not None


def test_fair_must_be_a_bool(make_node):
    with pytest.raises(WrongType, match="fair must be True or False"):
        make_node().handler("job", fair="yes")
