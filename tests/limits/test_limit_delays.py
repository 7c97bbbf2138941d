"""`Limit` beside what delays its statements and its steps: locked rows, and waits for a worker."""

import asyncio
import threading
import time
from collections import defaultdict
from itertools import pairwise

import pytest

from bikesched import DatabaseUnavailable, Limit, Rate
from bikesched._run.steps.admission import admit
from bikesched._store.dsn import parse_dsn
from tests.limits.support import results
from tests.support.nodes import reaches
from tests.support.waiting import until

PLACE = Limit("place", concurrency=1)
SPACED = Limit("spaced", rate=Rate(1, per=0.3))


@pytest.mark.parametrize("table", ["budgets", "limit_holders", "limit_lines", "limit_line_budgets", "limit_queue"])
async def test_a_locked_row_holds_up_only_the_steps_of_its_own_limit(make_node, db, table):
    node, go, started = make_node(slots=2, poll_interval=3600), asyncio.Event(), []

    async def hold() -> None:
        started.append(True)
        await go.wait()
        await asyncio.sleep(0.02)

    @node.handler("job")
    async def work(job):
        await job.step("hold", hold, limits=PLACE.of(job.payload))

    await node.start()
    touched = [await node.schedule(work, "locked")]
    await until(lambda: started)
    touched.append(await node.schedule(work, "locked"))
    await reaches(touched[1], "waiting")
    async with db.transaction():
        assert await db.fetch(f"SELECT FROM bikesched_{table} FOR UPDATE")
        go.set()
        touched += await node.schedule_many(work, ["locked"] * 3)
        await results(await node.schedule_many(work, ["free"] * 3))
        assert (await node.health()).ok
    await results(touched)
    await until(lambda: db.fetchval("SELECT count(*) = 0 FROM bikesched_limit_holders"))


@pytest.mark.parametrize("worker", ["thread", "connection"])
async def test_steps_that_waited_for_a_worker_do_not_begin_in_one_window(make_node, db, worker):
    node, go, begun = make_node(threads=1, transaction_connections=1), threading.Event(), []

    def call(*_) -> None:
        begun.append(time.monotonic())
        go.wait(30)

    @node.handler("job")
    async def work(job):
        step = job.step if worker == "thread" else job.transaction
        # A job with another step in flight is not released while it waits for a thread.
        await asyncio.gather(step("call", call, limits=SPACED), job.step("stay", until, go.is_set))

    await node.start()
    handles = await node.schedule_many(work, range(4))
    await until(lambda: db.fetchval("SELECT max(total) >= 4 FROM bikesched_starts"))
    await asyncio.sleep(0.35)  # until the last grant has left the window
    go.set()
    await results(handles)
    assert len(begun) == 4
    assert min(later - earlier for earlier, later in pairwise(begun)) > 0.1


async def test_room_is_lent_while_its_step_finds_no_slot_and_that_step_is_then_first(make_node, db):
    node, order, gates = make_node(), [], defaultdict(asyncio.Event)

    async def hold(label) -> None:
        order.append(label)
        await gates[label].wait()

    async def work(job):
        await job.step("hold", hold, job.payload, limits=None if job.payload == "hog" else PLACE)

    async def schedule(name, label, state):
        await reaches(handle := await node.schedule(name, label), state)
        return handle

    node.handler("wide")(work)
    node.handler("narrow", concurrency=1)(work)
    await node.start()
    await node.schedule("wide", "holder")
    await until(lambda: order)
    stuck = await schedule("narrow", "stuck", "waiting")
    await schedule("narrow", "hog", "running")
    behind = [await schedule("wide", label, "waiting") for label in ("borrower", "last")]
    gates["holder"].set()
    await reaches(stuck, "scheduled")
    await db.execute("UPDATE bikesched_limit_promises SET at = at - interval '5 s'")
    await until(lambda: "borrower" in order)
    gates["hog"].set()
    await reaches(stuck, "waiting")
    for label in ("borrower", "stuck", "last"):
        gates[label].set()
    await results([stuck, *behind])
    assert order == ["holder", "hog", "borrower", "stuck", "last"]


async def test_a_locked_limit_does_not_hold_up_a_start_that_leaves_it_unchanged(make_node, db):
    await make_node().start()
    async with db.transaction():
        assert await db.fetch("SELECT FROM bikesched_limits FOR UPDATE")
        await make_node(statement_timeout=5).start()


async def test_a_start_that_changes_a_locked_limit_names_the_cause(make_node, db):
    await make_node().start()
    await db.execute("UPDATE bikesched_limits SET concurrency = 7")
    async with db.transaction():
        assert await db.fetch("SELECT FROM bikesched_limits FOR UPDATE")
        with pytest.raises(DatabaseUnavailable, match=r"this node's limits.*has locked their rows"):
            await make_node(statement_timeout=1).start()


async def test_health_names_a_limit_whose_table_stays_locked(node, db, monkeypatch):
    monkeypatch.setattr("bikesched._store.limits.REPORT_LOCK_AFTER", 2)

    @node.handler("job")
    async def work(job):
        await job.step("call", int, limits=SPACED)

    async def is_named():
        return any(
            "limit 'spaced', which another transaction has locked" in one for one in (await node.health()).reasons
        )

    async with db.transaction():
        await db.execute("LOCK bikesched_budgets")
        handle = await node.schedule(work)
        await until(is_named)
    await handle.result(20)


@pytest.fixture
async def locker(dsn):
    connection = await parse_dsn(dsn).connect()
    yield connection
    connection.terminate()


@pytest.mark.parametrize("cause", ["locked jobs", "locked steps", "silent node"])
async def test_steps_that_cannot_come_for_their_room_leave_it_idle_only_once(make_node, db, locker, monkeypatch, cause):
    node, ran, go, back = make_node(), [], asyncio.Event(), asyncio.Event()

    async def hold(label) -> None:
        ran.append(label)
        await go.wait()

    async def stay_away(run, *arguments):
        permit = await admit(run, *arguments)
        if cause == "silent node" and run.claim["group_key"] == "absent":
            await back.wait()
        return permit

    @node.handler("job")
    async def work(job):
        await job.step("hold", hold, job.payload, limits=PLACE)

    monkeypatch.setattr("bikesched._run.steps.plan.admit", stay_away)
    await node.start()
    await node.schedule(work, "holder")
    await until(lambda: ran)
    absent = await node.schedule_many(work, range(20), group="absent")
    await until(lambda: db.fetchval("SELECT count(*) = 20 FROM bikesched_steps WHERE state = 'waiting'"))
    await reaches(last := await node.schedule(work, "last"), "waiting")
    locks = {
        "locked jobs": "SELECT FROM bikesched_jobs WHERE id = ANY ($1) FOR UPDATE",
        "locked steps": "SELECT FROM bikesched_steps WHERE job_id = ANY ($1) FOR UPDATE",
        "silent node": "SELECT $1::uuid[]",
    }
    await db.execute("UPDATE bikesched_jobs SET started_at = started_at - interval '5 s'")
    async with locker.transaction():
        await locker.execute(locks[cause], [handle.id for handle in absent])
        go.set()
        await until(lambda: db.fetchval("UPDATE bikesched_limit_promises SET at = at - interval '5 s' RETURNING true"))
        await db.execute("SELECT bikesched_notify('poll')")
        await last.result(20)
    back.set()
    await results(absent)
    assert sorted(ran[2:]) == list(range(20))
