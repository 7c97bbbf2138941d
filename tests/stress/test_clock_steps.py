"""The server's own clock is set, so that clock_timestamp() and now() jump as they do when NTP steps it."""

import asyncio
import json
import time

import pytest

from bikesched import Bikesched, FixedRate, Limit, Rate
from bikesched._node.peers import Peers
from bikesched._store.clock_steps import DatabaseClock
from bikesched._store.nodes import recover
from bikesched._store.session import Session
from tests.neighbours.locking import holding
from tests.stress.job_kinds import index_reads, open_snapshot
from tests.stress.servers import FAKETIME, SteppingPostgres
from tests.support.databases import dsn_with
from tests.support.nodes import reaches
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not FAKETIME, reason="libfaketime is not installed")
either_way = pytest.mark.parametrize("step", [-3600, 3600])


@pytest.fixture
async def server():
    async with SteppingPostgres.fresh() as server:
        yield server


@pytest.fixture
def dsn(server):
    return server.dsn()


@pytest.mark.parametrize("limit", ["rate", "group_rate", "limits"])
async def test_a_rate_neither_bursts_nor_stalls(server, make_node, limit):
    starts, rate = [], Rate(5, per=1)

    async def call() -> None:
        starts.append(time.monotonic())

    for node in (make_node(node_timeout=8), make_node(node_timeout=8)):

        @node.handler("job", **({} if limit == "limits" else {limit: rate}))
        async def note(job):
            await (job.step("call", call, limits=Limit("stepped", rate=rate)) if limit == "limits" else call())

        await node.start()
    await node.schedule_many("job", range(100), group="g")
    for windows, step in enumerate([3, -3, 3600, -7200], start=1):
        await until(lambda windows=windows: len(starts) >= 5 * windows)
        server.step_clock(step)
        await node.queue("default").resume()  # makes every node look at its lanes and timers at once
    await until(lambda: len(starts) >= 25)
    # On a loaded machine a handler may start well after its claim, which is what the rate counts.
    assert min(later - earlier for earlier, later in zip(starts, starts[5:], strict=False)) > 0.6


@either_way
async def test_a_live_node_keeps_its_job(server, make_node, db, step):
    worker, other, runs = make_node(node_timeout=600), make_node(node_timeout=2), []

    @worker.handler("job")
    async def long(job):
        runs.append(job.id)
        await asyncio.sleep(3600)

    await asyncio.gather(worker.start(), other.start())
    handle = await worker.schedule("job")
    await until(lambda: runs)
    server.step_clock(step)
    await until(lambda: db.fetchval("SELECT abs(date_part('epoch', total)) > 3000 FROM bikesched_clock_steps"))
    await db.execute("SELECT bikesched_recover(NULL)")

    async def both_show_as_alive():
        return [node.alive for node in await other.admin.nodes()] == [True, True]

    await until(both_show_as_alive)
    assert (await handle.info()).state == "running" and len(runs) == 1


@pytest.mark.parametrize("witnessed", [True, False])
async def test_a_dead_node_does_not_look_alive_after_a_step_back(server, make_node, producer, db, witnessed):
    node = make_node(node_timeout=2)

    @node.handler("job")
    async def nothing(job):
        pass

    if witnessed:
        await node.start()
    handle = await producer.schedule("job", delay=7200)
    await db.execute("""
        INSERT INTO bikesched_nodes (id, name, pid, slots, running, handlers, started_at, seen_at, expires_at)
        VALUES (gen_random_uuid(), 'dead', 1, 1, 1, '{job}', now(), now(), now() + interval '2 s');
        UPDATE bikesched_jobs SET state = 'running', run = 1, wake_at = NULL, run_at = now() - interval '2 h',
            node_id = (SELECT id FROM bikesched_nodes WHERE name = 'dead')""")
    server.step_clock(-3600)
    if not witnessed:
        await node.start()
    await until(lambda: db.fetchval("SELECT state = 'succeeded' FROM bikesched_jobs WHERE id = $1", handle.id))


async def test_a_group_keeps_its_order_and_lanes_hide_nothing_after_a_step_back(server, node):
    order, go = [], asyncio.Event()

    @node.handler("job", group_concurrency=1)
    async def note(job):
        await go.wait()
        order.append(job.payload)

    await reaches(await node.schedule("job", 0, group="g"), "running")
    await node.schedule_many("job", [1, 2], group="g")
    await node.queue("default").pause()
    await node.schedule("job", "before")
    server.step_clock(-3600)
    await node.schedule_many("job", [3, 4], group="g")
    await node.schedule("job", "after")
    await node.queue("default").resume()
    go.set()
    await until(lambda: len(order) == 7)
    assert [payload for payload in order if isinstance(payload, int)] == [0, 1, 2, 3, 4]


async def test_a_group_keeps_its_order_through_steps_while_its_next_job_is_locked(server, node, db):
    order, go = [], asyncio.Event()

    @node.handler("job", group_concurrency=1)
    async def note(job):
        await go.wait()
        order.append(job.payload)

    await reaches(await node.schedule("job", 0, group="g"), "running")
    await node.schedule("job", "delayed", group="g", delay=7200)
    locked = await node.schedule("job", 1, group="g")
    async with db.transaction():
        await db.execute("SELECT FROM bikesched_jobs WHERE id = $1 FOR UPDATE", locked.id)
        for number, step in enumerate([-3600, -60, 1800], start=2):
            server.step_clock(step)
            await node.schedule("job", number, group="g")
    go.set()
    await until(lambda: len(order) == 5)
    assert order == [0, 1, 2, 3, 4]


async def test_a_live_node_whose_row_is_locked_keeps_its_job_after_a_step_forward(server, make_node, db):
    worker, other = make_node(node_timeout=600), make_node(node_timeout=2)

    @worker.handler("job")
    async def long(job):
        await asyncio.sleep(3600)

    await asyncio.gather(worker.start(), other.start())
    await reaches(await worker.schedule("job"), "running")
    async with db.transaction():
        await db.execute("SELECT FROM bikesched_nodes WHERE expires_at > now() + interval '1 minute' FOR UPDATE")
        server.step_clock(3600)
        await until(lambda: db.fetchval("SELECT bikesched_clock_offset() > '3000 s'"))
    assert await db.fetchval("SELECT recovered FROM bikesched_recover(NULL)") == 0


@either_way
async def test_a_step_that_follows_one_that_the_node_has_not_read_is_noticed(server, producer, db, step):
    session, late, quick = Session(db, "public"), DatabaseClock(), DatabaseClock()
    await late.read(session)
    await quick.read(session)
    server.step_clock(60)
    await quick.read(session)
    server.step_clock(step)
    await late.read(session)
    assert await db.fetchval("SELECT date_part('epoch', bikesched_clock_offset())") == pytest.approx(60 + step, abs=20)


@either_way
async def test_a_step_that_is_recorded_during_a_statement_counts_once(server, producer, db, step):
    session, clock = Session(db, "public"), DatabaseClock()
    await clock.read(session)
    await db.execute("""
        CREATE FUNCTION lead_after_a_wait() RETURNS float8 LANGUAGE plpgsql AS $$ BEGIN
            PERFORM bikesched_check_clock(NULL, NULL, NULL, NULL, NULL);
            PERFORM pg_advisory_lock(1);
            RETURN date_part('epoch', bikesched_clock_lead('10 s'));
        END $$;
        SELECT pg_advisory_lock(1)""")
    lead = asyncio.create_task(server.execute("SELECT lead_after_a_wait()"))
    await until(lambda: db.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"))
    server.step_clock(step)
    await clock.read(session)
    await db.execute("SELECT pg_advisory_unlock(1)")
    assert await lead == pytest.approx(step, abs=20)


async def steady_errors(db, clock):
    """How far each bound of steady time is from the machine's own clock, which no step has touched."""
    bounds = (
        "SELECT bikesched_steady_earliest(), bikesched_steady_latest() FROM bikesched_check_clock($1, $2, $3, $4, $5)"
    )
    return [bound.timestamp() - time.time() for bound in await db.fetchrow(bounds, *clock.expected())]


async def test_steady_time_ignores_steps_however_they_meet_the_nodes(server, producer, db, dsn):
    session, old, right = Session(db, "public"), DatabaseClock(), pytest.approx([0, 0], abs=20)
    await old.read(session)
    for step in (-600, 600):
        server.step_clock(step)  # a node starts before any other has noticed it
        await (new := DatabaseClock()).read(session)
        await old.read(session)
        assert await steady_errors(db, new) == right
        await new.read(session)

        async with holding(dsn, "SELECT bikesched_lock('clock')"):  # another node is slow to record it
            server.step_clock(3 * step)
            await old.read(session)
            assert await steady_errors(db, old) == right

        await new.read(session)
        assert await steady_errors(db, new) == right

    async with holding(dsn, "SELECT bikesched_lock('turns')"):  # it steps again while a step back is being recorded
        server.step_clock(-600)
        reading = asyncio.create_task(old.read(session))
        await until(lambda: server.execute("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        server.step_clock(-6000)
    await reading
    for clock in (new, old):
        assert await steady_errors(db, clock) == right

    expected = old.expected()  # a statement is held up on its way, which must not begin a rate's window early
    await asyncio.sleep(0.5)
    late = await db.fetchval(
        "SELECT bikesched_steady_latest() FROM bikesched_check_clock($1, $2, $3, $4, $5)", *expected
    )
    assert late.timestamp() >= expected[0] + 0.45

    steps = await db.fetch("TABLE bikesched_clock_steps")
    earliest, latest, *rest = old.expected()  # a node was frozen for a minute just before it sent a statement
    check = "SELECT bikesched_steady_latest() FROM bikesched_check_clock($1, $2, $3, $4, $5)"
    assert (await db.fetchval(check, earliest - 60, latest - 60, *rest)).timestamp() > earliest - 1
    assert await db.fetch("TABLE bikesched_clock_steps") == steps


async def test_only_a_silence_that_another_node_has_timed_makes_a_node_dead(server, make_node, db, dsn):
    await make_node(node_timeout=600).start()
    session, peers = Session(db, "public"), Peers()

    async def look(now):
        peers.observe(json.loads(await db.fetchval("SELECT bikesched_peers(NULL)")), now)

    async def beat():
        """As the node does it, while its row is locked."""
        return await db.fetchval("""SELECT was_dead FROM bikesched_nodes,
            bikesched_heartbeat(id, name, pid, slots, queues, handlers, 600, NULL, NULL, 0, 0, 0, 0, 0, 2)""")

    async with holding(dsn, "SELECT FROM bikesched_nodes FOR UPDATE"):
        await look(0)
        await beat()
        server.step_clock(3600)  # no node has noticed this
        await look(10)
        assert peers.silent(10 + 0.9 * 600) == []
        [silent] = peers.silent(610)

        assert not await beat()  # just in time
        await recover(session, None, [silent])
        assert not await beat()

        await look(700)
        server.step_clock(-7200)
        await recover(session, None, peers.silent(1300))
        assert await beat()  # it learns that it has lost its jobs


async def test_a_step_back_hides_no_event_from_a_job_and_shows_none_that_was_used(server, node):
    @node.handler("wait")
    async def wait(job):
        return await job.wait_for_event("paid", "paid", job.payload, timeout=60)

    async def result_of(key):
        return await (await node.schedule("wait", key)).result(20)

    await node.publish("paid", "used", "old")
    assert await result_of("used") == "old"
    await node.publish("paid", "early", "early")
    await node.queue("slow").pause()
    older = [await node.schedule("wait", key, queue="slow") for key in ("late", "shared", "early")]
    server.step_clock(-3600)
    for key in ("late", "shared"):
        await node.publish("paid", key, key)
    assert [await result_of("shared"), await result_of("early")] == ["shared", "early"]
    await node.queue("slow").resume()
    assert [await handle.result(20) for handle in older] == ["late", "shared", "early"]

    await reaches(newer := await node.schedule("wait", "used"), "waiting")
    await node.publish("paid", "used", "new")
    assert await newer.result(20) == "new"


async def test_a_sleep_ends_although_its_timer_fired_under_a_lock_and_the_clock_stepped_back(
    server, make_node, db, dsn
):
    node = make_node(node_timeout=2)

    @node.handler("nap")
    async def nap(job):
        await job.sleep("nap", 1800)

    await node.start()
    await reaches(handle := await node.schedule("nap"), "waiting")
    async with holding(dsn, "SELECT FROM bikesched_steps FOR UPDATE"):
        server.step_clock(3600)
        await until(lambda: db.fetchval("SELECT wake_at IS NULL FROM bikesched_jobs"))
        server.step_clock(-3600)
    await until(lambda: db.fetchval("SELECT count(*) = 0 FROM bikesched_inbox"))
    server.step_clock(7200)
    await handle.result(10)


async def test_timers_follow_a_step_forward_and_a_step_back_repeats_no_tick(server, make_node):
    node, ticks = make_node(node_timeout=2), []

    @node.handler("tick", recurrence=FixedRate(0.2))
    async def tick(job):
        ticks.append(job.occurrence.due_at)

    @node.handler("nap")
    async def nap(job):
        await job.sleep("nap", 1800)

    await node.start()
    await reaches(handle := await node.schedule("nap"), "waiting")
    server.step_clock(3600)
    await handle.result(20)
    server.step_clock(-1)
    so_far = len(ticks)
    await until(lambda: len(ticks) >= so_far + 3)
    assert ticks == sorted(set(ticks))


async def test_after_a_step_back_under_an_old_snapshot_claims_skip_the_jobs_that_have_run(server, make_node, dsn, db):
    async def started():
        node = make_node(node_timeout=2, poll_interval=3600, listen_dsn=dsn_with(dsn, application_name="listener"))

        @node.handler("job", slots=5)
        async def nothing(job):
            pass

        await node.start()
        return node

    async def reads_of_one_by_one(node):
        before = await index_reads(dsn, "public", "bikesched_jobs_claimable")
        for _ in range(10):
            await (await node.schedule("job")).result(20)
        return await index_reads(dsn, "public", "bikesched_jobs_claimable") - before

    await Bikesched(dsn).migrate()
    async with open_snapshot(dsn):
        node = await started()
        await (await node.schedule("job")).result(20)
        await db.execute("""SELECT count(bikesched_schedule('job')) FROM generate_series(1, 3000);
                            DELETE FROM bikesched_jobs """)
        server.step_clock(-3600)
        await until(lambda: db.fetchval("SELECT count(*) FROM bikesched_clock_steps"))
        assert await reads_of_one_by_one(node) < 15_000
        await node.stop()
        assert await reads_of_one_by_one(await started()) < 15_000
