"""A lock that an operator's open transaction holds delays only the job that it is on."""

import asyncio
from collections import Counter
from uuid import uuid4

import pytest

from bikesched import DatabaseError, Job, JobCancelled, JobFailed, Stream, TypedEvent
from bikesched._node.dispatch.lanes import Request
from tests.neighbours.locking import JOB_LOCKS, STEP_LOCK, holding, locking
from tests.support.nodes import ONCE, QUICK, reaches
from tests.support.waiting import until

PING = TypedEvent("ping", int)


@pytest.fixture
async def node(make_node):
    """It has two slots, and would give up on a blocked statement only long after a test has."""
    node = make_node(slots=2, node_timeout=600, statement_timeout=300)

    @node.handler("bystander", group_concurrency=1)
    async def bystander(job: Job[str]) -> int:
        await job.progress(1, 2)
        await job.step("step", asyncio.sleep, 0)
        return await job.wait_for_event("ping", PING, job.payload)

    await node.start()
    return node


async def others_go_on(node):
    """A job is scheduled, merged, given a permit and an event, records its steps, and ends."""
    key = uuid4().hex
    async with asyncio.timeout(20):
        handle = await node.schedule("bystander", key, group=key, unique_key=key)
        await reaches(handle, "waiting")
        await node.publish(PING, key, 7)
        assert await handle.result() == 7


@pytest.mark.parametrize("how", JOB_LOCKS)
async def test_the_outcomes_of_locked_jobs_wait_alone(node, dsn, how):
    go, calls = asyncio.Event(), Counter()

    @node.handler("locked", retry=ONCE)
    async def locked(job: Job[bool]) -> str:
        calls[job.id] += 1
        await go.wait()
        if job.payload:
            raise ValueError("no")
        return "yes"

    succeeds, fails = [await node.schedule("locked", payload) for payload in (False, True)]
    await until(lambda: len(calls) == 2)
    async with locking(dsn, succeeds, fails, how=JOB_LOCKS[how]):
        go.set()
        await others_go_on(node)
    assert await succeeds.result(20) == "yes"
    with pytest.raises(JobFailed, match="no"):
        await fails.result(20)
    assert set(calls.values()) == {1}


async def test_what_waits_for_a_lock_is_not_tried_again_with_every_batch(node, dsn, db):
    def put_off():
        return db.fetchval("SELECT id FROM bikesched_inbox WHERE put_off AND job_id = $1", locked.id)

    async def others_go_on_without_it():
        before = await put_off()
        await others_go_on(node)
        return before is not None and before == await put_off()  # each try gives the entry a new id

    await reaches(locked := await node.schedule("bystander", "locked"), "waiting")
    async with locking(dsn, locked):
        await node.publish(PING, "locked", 1)
        await until(others_go_on_without_it)
    assert await locked.result(20) == 1


@pytest.mark.parametrize("table", ["bikesched_mailbox_holders", "bikesched_streams"])
async def test_the_outcomes_of_jobs_with_a_locked_mailbox_or_stream_wait_alone(node, dsn, table):
    go, ready = asyncio.Event(), []

    @node.handler("locked", retry=ONCE)
    async def locked(job: Job[str]) -> None:
        if job.restarts:
            return
        await job.emit("emit", Stream("log"), 1)
        ready.append(job.id)
        await go.wait()
        if job.payload == "fails":
            raise ValueError("no")
        if job.payload == "restarts":
            await job.restart("restarted")

    for outcome, state in {"succeeds": "succeeded", "fails": "failed", "restarts": "succeeded"}.items():
        go.clear()
        handle = await node.send("inbox", outcome, start=locked.with_options(outcome))
        await until(lambda handle=handle: handle.id in ready)
        async with holding(dsn, f"SELECT FROM {table} FOR UPDATE"):
            go.set()
            await others_go_on(node)
        await reaches(handle, state)


@pytest.mark.parametrize("write", ["step", "progress", "child", "parallel steps", "transaction"])
async def test_a_locked_job_that_writes_holds_no_slot(node, dsn, db, write):
    go, started, calls = asyncio.Event(), [], []
    await db.execute("CREATE TABLE effects (n integer)")

    async def work() -> None:
        calls.append(1)

    async def insert(connection) -> None:
        await connection.execute("INSERT INTO effects VALUES (1)")

    @node.handler("child")
    async def child(job: Job[None]) -> None:
        await work()

    @node.handler("locked", retry=ONCE)
    async def locked(job: Job[None]) -> None:
        started.append(job.id)
        await go.wait()
        if write == "step":
            await job.step("step", work, retry=ONCE)
        elif write == "progress":
            await job.progress(1, 1)
        elif write == "child":
            await job.call("child", child)
        elif write == "parallel steps":
            await asyncio.gather(job.step("a", work), job.step("b", work))
        else:
            await job.transaction("step", insert, retry=ONCE)

    handles = [await node.schedule("locked") for _ in range(2)]
    await until(lambda: len(started) == 2)
    async with locking(dsn, *handles):
        go.set()
        await others_go_on(node)
    for handle in handles:
        await handle.result(20)
    effects = len(calls) + await db.fetchval("SELECT count(*) FROM effects")
    assert effects == {"progress": 0, "parallel steps": 4}.get(write, 2)


async def test_a_job_that_was_blocked_waits_for_a_free_slot(make_node, dsn, db):
    node, go, leave, log = make_node(slots=1), asyncio.Event(), asyncio.Event(), []

    @node.handler("locked")
    async def locked(job: Job[None]) -> None:
        await go.wait()
        await job.step("step", asyncio.sleep, 0)
        log.append("locked goes on")

    @node.handler("other")
    async def other(job: Job[None]) -> None:
        await leave.wait()
        log.append("other ends")

    await node.start()
    await reaches(handle := await node.schedule("locked"), "running")
    async with locking(dsn, handle):
        go.set()
        await reaches(await node.schedule("other"), "running")
    await until(lambda: db.fetchval("SELECT count(*) FROM bikesched_steps"))
    await handle.info()
    leave.set()
    await handle.result(20)
    assert log == ["other ends", "locked goes on"]


async def test_a_locked_step_delays_its_own_wait_and_retry(node, dsn):
    go, tries = asyncio.Event(), []

    async def flaky() -> None:
        tries.append(1)
        if len(tries) == 1:
            raise ValueError
        await go.wait()

    @node.handler("retries")
    async def retries(job: Job[None]) -> None:
        await job.step("flaky", flaky, retry=QUICK)

    waits = await node.schedule("bystander", "locked")
    await reaches(waits, "waiting")
    retrying = await node.schedule("retries")
    await until(lambda: len(tries) == 2)
    async with locking(dsn, waits, retrying, how=STEP_LOCK):
        go.set()
        await node.publish(PING, "locked", 1)
        await others_go_on(node)
    assert await waits.result(20) == 1
    await retrying.result(20)
    assert len(tries) == 2


async def test_a_locked_step_delays_its_own_timer(node, dsn, db):
    @node.handler("sleeps")
    async def sleeps(job: Job[float]) -> None:
        await job.sleep("nap", job.payload)

    await reaches(locked := await node.schedule("sleeps", 2.0), "waiting")
    async with locking(dsn, locked, how=STEP_LOCK):
        await (await node.schedule("sleeps", 2.0)).result(20)
        assert (await locked.info()).state == "waiting"
    await locked.result(20)


async def test_cancelling_a_locked_job_delays_no_other_cancel(node, make_node, dsn):
    locked, free = [await node.schedule("bystander", "x", delay=3600) for _ in range(2)]
    async with locking(dsn, locked):
        cancelling = asyncio.ensure_future(locked.cancel())
        assert await asyncio.wait_for(free.cancel(), 20)
        async with make_node(work=False, statement_timeout=1) as hasty:
            with pytest.raises(DatabaseError, match="locked by another transaction"):
                await hasty.job(locked.id).cancel()
        assert not cancelling.done()
    assert await cancelling
    with pytest.raises(JobCancelled):
        await locked.result(20)


async def test_a_locked_job_keeps_its_place_in_its_group(node, dsn):
    go, order = asyncio.Event(), []

    @node.handler("grouped", group_concurrency=1)
    async def grouped(job: Job[int]) -> None:
        order.append(job.payload)
        await go.wait()

    first, second, third = [await node.schedule("grouped", n, group="g") for n in range(3)]
    await reaches(first, "running")
    async with locking(dsn, second):
        go.set()
        await first.result(20)
        await others_go_on(node)
    await third.result(20)
    assert order == [0, 1, 2]


@pytest.mark.parametrize("table", ["bikesched_jobs", "bikesched_idempotency_keys"])
async def test_a_duplicate_of_a_locked_job_is_merged_later(node, dsn, db, table):
    first = await node.schedule("bystander", "old", unique_key="k", idempotency_key="i", delay=3600)
    async with holding(dsn, f"SELECT FROM {table} FOR UPDATE"):
        second = await asyncio.wait_for(node.schedule("bystander", "new", unique_key="k", delay=3600), 20)
        assert second.id == first.id
        await others_go_on(node)
    payloads = 'SELECT array_agg(payload) = \'{"\\"new\\""}\' FROM bikesched_jobs WHERE ended_at IS NULL'
    await until(lambda: db.fetchval(payloads))


async def test_a_stricter_limit_passes_over_a_locked_job(node, make_node, dsn, db):
    async def idle(job: Job[None]) -> None:
        pass

    def node_with(limit):
        other = make_node(queues=["elsewhere"])
        other.handler("regrouped", group_concurrency=limit)(idle)
        return other

    async def permits():
        return await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE name = 'regrouped' AND gate IS NULL")

    async def permits_are(count):
        return await permits() == count

    await node_with(3).start()
    handles = [await node.schedule("regrouped", group="g") for _ in range(3)]
    await until(lambda: permits_are(3))
    async with locking(dsn, *handles[1:]):
        await asyncio.wait_for(node_with(1).start(), 20)
        await others_go_on(node)
        assert await permits() == 2
    await until(lambda: permits_are(1))


async def test_a_locked_pause_delays_no_other_queue(node, dsn):
    await node.queue("paused").pause()
    async with holding(dsn, "SELECT FROM bikesched_paused_queues FOR UPDATE"):
        pausing = [asyncio.ensure_future(node.queue("paused").pause()) for _ in range(4)]
        await others_go_on(node)
    await asyncio.gather(*pausing)


async def test_a_locked_handler_row_delays_only_its_new_limits(node, make_node, dsn):
    async def changed(job: Job[str]) -> None:
        pass

    newer = make_node(queues=["elsewhere"])
    newer.handler("bystander", group_concurrency=2)(changed)
    await others_go_on(node)
    async with holding(dsn, "SELECT FROM bikesched_handlers FOR UPDATE"):
        starting = asyncio.ensure_future(newer.start())
        for _ in range(3):
            await others_go_on(node)
    await starting


@pytest.mark.parametrize("table", ["bikesched_steps", "bikesched_idempotency_keys"])
async def test_retention_passes_over_a_job_with_a_locked_row(make_node, dsn, db, table):
    async def one_step(job: Job[None]) -> None:
        await job.step("step", asyncio.sleep, 0)

    async def remain(*ids):
        return [row["id"] for row in await db.fetch("SELECT id FROM bikesched_jobs")] == list(ids)

    async with make_node() as node:
        node.handler("kept")(one_step)
        locked, free = [await node.schedule("kept", idempotency_key=str(n)) for n in range(2)]
        await locked.result(20), await free.result(20)
    await db.execute("DELETE FROM bikesched_nodes")
    cleaner = make_node(retention=0.01)
    cleaner.handler("kept")(one_step)
    async with holding(dsn, f"SELECT FROM {table} WHERE job_id = $1 FOR UPDATE", locked.id):
        await cleaner.start()
        await until(lambda: remain(locked.id))
    await until(remain)


async def test_a_locked_event_is_delivered_and_later_marked_as_taken(node, dsn, db):
    await node.publish(PING, "locked", 1)
    async with holding(dsn, "SELECT FROM bikesched_events FOR UPDATE"):
        assert await (await node.schedule("bystander", "locked")).result(20) == 1
        await others_go_on(node)
    await until(lambda: db.fetchval("SELECT every(taken_at IS NOT NULL) FROM bikesched_events"))


async def test_a_locked_inbox_entry_delays_no_other(producer, make_node, db):
    node = make_node()

    @node.handler("job", group_concurrency=1)
    async def nothing(job):
        pass

    await producer.schedule("job", group="locked")
    async with db.transaction():
        assert await db.fetch("SELECT id FROM bikesched_inbox FOR UPDATE")
        await node.start()
        await (await node.schedule("job", group="other")).result(20)
    await until(lambda: db.fetchval("SELECT count(*) = 0 FROM bikesched_inbox"))


async def test_claims_do_not_read_again_all_that_was_claimed_behind_a_locked_job(make_node, producer, dsn, monkeypatch):
    node, cursors, go_on = make_node(slots=2), [], asyncio.Event()
    claim = Request.claim
    monkeypatch.setattr("bikesched._node.dispatch.passed_jobs.PASS_AFTER", 0)
    monkeypatch.setattr(Request, "claim", lambda self, *rest: cursors.append(self.cursors[0]) or claim(self, *rest))

    @node.handler("job")
    async def job(job):
        if job.payload >= 40:
            await go_on.wait()

    first, *others = await producer.schedule_many("job", range(50))
    async with locking(dsn, first):
        await node.start()
        await reaches(others[39], "running")
    assert len(set(cursors)) > 3
    go_on.set()
    await first.result(20)


@pytest.mark.parametrize("locked", [1, 20])
async def test_a_passed_job_runs_once_it_is_free_while_its_lane_stays_busy(
    make_node, producer, dsn, monkeypatch, locked
):
    node, claims, claim = make_node(slots=2), [], Request.claim
    monkeypatch.setattr("bikesched._node.dispatch.passed_jobs.PASS_AFTER", 0)
    monkeypatch.setattr("bikesched._node.dispatch.passed_jobs.REVISIT_AFTER", 0.5)
    monkeypatch.setattr(Request, "claim", lambda self, *rest: claims.append(self) or claim(self, *rest))

    @node.handler("job")
    async def job(job):
        await asyncio.sleep(0.01)

    handles = await producer.schedule_many("job", range(5000))
    async with locking(dsn, *handles[:locked]):
        async with locking(dsn, handles[locked]):
            await node.start()
            await reaches(handles[100], "succeeded")
        await handles[locked].result(20)
        assert (await handles[-1].info()).state == "scheduled"
    assert locked > 1 or any(request.revisit for request in claims)  # a few are tried without going back


async def test_a_locked_row_of_the_waits_holds_up_only_its_job(node, dsn):
    await reaches(locked := await node.schedule("bystander", "locked"), "waiting")
    async with holding(dsn, "SELECT FROM bikesched_waits FOR UPDATE"):
        await node.publish(PING, "locked", 3)
        await others_go_on(node)
    assert await locked.result(20) == 3
