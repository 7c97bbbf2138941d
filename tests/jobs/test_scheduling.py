"""What `schedule` stores, and when and in what order it starts."""

import asyncio
from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid4

import pytest

from bikesched import BikeschedError, InvalidArgument, Job, JobState, Retry, TypedJob
from tests.support.waiting import until

DOUBLE = TypedJob("double", int, int, queue="sums", priority=3, retry=Retry(attempts=4))


async def double(job):
    return job.payload * 2


async def test_a_scheduled_job_is_committed_and_plain_sql_reads_it(node, db):
    at = datetime(2100, 1, 1, tzinfo=UTC)
    handle = await node.schedule(DOUBLE, 1, at=at, reference=42)
    row = await db.fetchrow("SELECT id, name, queue, state, reference, run_at FROM bikesched_jobs")
    assert tuple(row) == (handle.id, "double", "sums", "scheduled", "42", at)
    assert (type(handle.id), handle.id.version, handle.created) == (UUID, 7, True)
    info = await node.job(str(handle.id)).info()
    assert (info.id, info.state, info.priority, info.attempt, info.run_at) == (handle.id, JobState.scheduled, 3, 1, at)


async def test_a_handler_sees_its_job_and_options_override_the_typed_jobs(node):
    seen = []

    @node.handler(DOUBLE)
    async def note(job: Job[int]) -> int:
        seen.append((job.id, job.name, job.queue, job.payload, job.attempt, job.max_attempts, job.reference))
        assert abs(job.created_at - datetime.now(UTC)) < timedelta(minutes=1)
        return 0

    assert (note, note.fn.__name__) == (DOUBLE, "note")
    plain = await node.schedule(DOUBLE, 1)
    await plain.result(20)
    special = await node.schedule("double", 2, queue="urgent", priority=9, attempts=2, reference="r")
    await special.result(20)
    assert seen == [(plain.id, "double", "sums", 1, 1, 4, None), (special.id, "double", "urgent", 2, 1, 2, "r")]
    assert (await special.info()).priority == 9


async def test_a_wrong_argument_is_named_and_stores_nothing(node, db):
    wrong = [
        ("delay", -1),
        ("delay", "soon"),
        ("delay", float("nan")),
        ("delay", timedelta.max),
        ("at", datetime(2100, 1, 1)),
        ("at", "2100-01-01"),
        ("priority", 1.5),
        ("priority", 2**31),
        ("queue", ""),
        ("queue", "q" * 201),
        ("queue", "a\tb"),
        ("attempts", 0),
        ("run_timeout", 0),
        ("idempotency_key", "k" * 10_000),
        ("idempotency_key", "a\0b"),
        ("idempotency_key", "\ud800"),
        ("idempotency_key", float("nan")),
        ("reference", "r" * 501),
        ("connection", "postgresql://"),
        ("dealy", 1),
    ]
    for name, value in wrong:
        with pytest.raises(InvalidArgument, match=name):
            await node.schedule(DOUBLE, 1, **{name: value})
    calls = {
        "at and delay": lambda: node.schedule(DOUBLE, 1, delay=1, at=datetime.now(UTC)),
        "payload": lambda: node.schedule(DOUBLE, "one"),
        "job must have": lambda: node.schedule("n" * 201),
        "job must be": lambda: node.schedule(double),
        "payloads must": lambda: node.schedule_many(DOUBLE, "123"),
        r"payloads\[2\]": lambda: node.schedule_many(DOUBLE, [1, 2, "three"]),
        "job_id": lambda: node.job("17").info(),
        "timeout": lambda: node.job(uuid4()).result(-1),
        "reason": lambda: node.job(uuid4()).cancel(5),
    }
    for message, call in calls.items():
        with pytest.raises(BikeschedError, match=message):
            await call()
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 0


async def test_names_and_keys_work_up_to_their_limits(node):
    name, key = "😀" * 200, "🔑" * 500
    job = node.handler(name, queue=name)(double)
    handle = await node.schedule(job, 2, idempotency_key=key, reference=key)
    assert await handle.result(20) == 4
    assert (await handle.info()).reference == key


async def test_an_idempotency_key_has_one_job_per_name(node, make_node):
    node.handler("double")(double)
    key = uuid4()
    async with make_node(work=False) as other:
        calls = [each.schedule("double", 1, idempotency_key=k) for each in (node, other) for k in [key, str(key)] * 10]
        handles = await asyncio.gather(*calls)
    assert len({handle.id for handle in handles}) == sum(handle.created for handle in handles) == 1
    assert await handles[0].result(20) == 2
    after_its_end = await node.schedule("double", 5, idempotency_key=key)
    assert (after_its_end.created, await after_its_end.result(20)) == (False, 2)
    assert (await node.schedule("another", idempotency_key=key)).created


async def test_schedule_many_keeps_order_and_takes_options_per_item(node):
    job = node.handler("double")(double)
    keyed = job.with_options(7, idempotency_key="k", reference="own")
    handles = await node.schedule_many(job, (item for item in [1, keyed, 3, keyed]), reference="shared")
    assert [await handle.result(20) for handle in handles] == [2, 14, 6, 14]
    assert [handle.created for handle in handles] == [True, True, True, False]
    assert [(await handle.info()).reference for handle in handles[:2]] == ["shared", "own"]
    assert await node.schedule_many(job, []) == []


async def test_schedule_many_stores_each_item_once_however_the_list_is_split(make_node, db):
    async with make_node(work=False) as node:
        for size in (200, 201, 301, 302, 501, 502, 5001):
            handles = await node.schedule_many("job", range(size), reference=size)
            stored = await db.fetch("SELECT id, payload FROM bikesched_jobs WHERE reference = $1", str(size))
            assert dict(stored) == {handle.id: str(n) for n, handle in enumerate(handles)}


async def test_what_the_database_refuses_fails_its_whole_call_and_no_other(node, db):
    await db.execute("ALTER TABLE bikesched_jobs ADD CHECK (payload <> '5500')")
    refused_many, refused_one, *neighbours = await asyncio.gather(
        node.schedule_many("many", range(6000)),  # more than one statement's worth
        node.schedule("one", 5500),
        *(node.schedule("neighbour", n) for n in range(30)),
        return_exceptions=True,
    )
    assert isinstance(refused_many, BikeschedError)
    assert isinstance(refused_one, BikeschedError)
    assert {row["id"] for row in await db.fetch("SELECT id FROM bikesched_jobs")} == {each.id for each in neighbours}


async def test_jobs_start_by_priority_then_due_time_across_names_and_queues(make_node):
    worker, started = make_node(slots=1), []

    async def note(job):
        started.append(job.payload)

    for name in "abc":
        worker.handler(name)(note)
    now = datetime.now(UTC)
    async with make_node(work=False) as producer:
        jobs = [(n * 7 % 5 - 2, n * 11 % 30 + 60, "abc"[n % 3], "xy"[n % 2]) for n in range(30)]
        for priority, age, name, queue in jobs:
            at = now - timedelta(seconds=age)
            await producer.schedule(name, [priority, age], priority=priority, at=at, queue=queue)
        await producer.schedule("a", "not due", priority=100, delay=3600)
    await worker.start()
    await until(lambda: len(started) == 30)
    assert started == sorted(started, reverse=True)


async def test_an_urgent_job_overtakes_a_backlog(make_node):
    worker, started, gate = make_node(slots=1), [], asyncio.Event()

    @worker.handler("note")
    async def note(job):
        started.append(job.payload)
        await gate.wait()

    await worker.start()
    await worker.schedule_many(note, range(20))
    await until(lambda: started)
    await worker.schedule(note, "urgent", priority=1)
    await asyncio.sleep(0.2)  # for the notification
    gate.set()
    await until(lambda: len(started) == 21)
    assert started == [0, "urgent", *range(1, 20)]


async def test_a_delayed_job_starts_on_time_without_a_poll_and_never_early(node, make_node):
    node.handler("double")(double)
    async with make_node(work=False) as producer:
        await producer.schedule("double", 0, delay=30)
        handles = [await producer.schedule("double", 1, delay=delay) for delay in (0.4, 0.1, timedelta(seconds=0.2))]
        handles.append(await producer.schedule("double", 1, at=datetime.now(UTC) + timedelta(seconds=0.3)))
        for handle in handles:
            await handle.result(20)
            info = await handle.info()
            assert info.created_at < info.run_at <= info.started_at < info.run_at + timedelta(seconds=3)


async def test_a_node_claims_only_its_own_names_and_queues(make_node, db):
    old, new = make_node(queues=["default"], slots=2), make_node()
    old.handler("known")(double)
    new.handler("unknown")(double)
    await old.start()
    unknown = await old.schedule_many("unknown", range(2000), priority=10)
    elsewhere = await old.schedule("known", 1, queue="elsewhere")
    assert await (await old.schedule("known", 2)).result(20) == 4
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE started_at IS NOT NULL") == 1
    await new.start()
    assert await unknown[-1].result(30) == 3998
    assert (await elsewhere.info()).state == "scheduled"


async def test_slots_bound_the_handlers_that_run_at_once(make_node):
    worker, running, peak = make_node(slots=5), set(), 0

    @worker.handler("count")
    async def count(job):
        nonlocal peak
        running.add(job.id)
        await until(lambda: peak >= 5 or len(running) >= 5)
        peak = max(peak, len(running))
        await asyncio.sleep(0.005)
        running.remove(job.id)

    await worker.start()
    await asyncio.gather(*(handle.result(20) for handle in await worker.schedule_many(count, range(60))))
    assert peak == 5


async def test_a_flood_that_falls_due_at_once_is_released_in_batches(node, db):
    node.handler("double")(double)
    await node.schedule_many("flood", range(6000), delay=0.3)
    assert await (await node.schedule("double", 1, delay=0.3)).result(30) == 2
    await until(lambda: db.fetchval("SELECT count(lane) = 6000 FROM bikesched_jobs"))
    per_transaction = "SELECT count(*) FROM bikesched_jobs WHERE name = 'flood' GROUP BY xmin::text ORDER BY 1 DESC"
    assert await db.fetchval(per_transaction) <= 2000


async def test_other_timers_overtake_floods_and_each_lane_keeps_its_order(producer, make_node, db):
    async def release_of(reference):
        """The transaction that made it claimable."""
        return await db.fetchval("SELECT xmin::text::bigint FROM bikesched_jobs WHERE reference = $1", reference)

    async def released_up_to(transaction):
        return await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE xmin::text::bigint <= $1", transaction)

    await producer.schedule_many("flood", range(9000), delay=3600)
    await producer.schedule_many("second flood", range(3000), delay=3600)
    await producer.schedule("flood", delay=3600, reference="same lane")
    await producer.schedule("flood", delay=3600, reference="urgent", priority=1)
    await producer.schedule("other", delay=3600, reference="other name")
    await db.execute("UPDATE bikesched_jobs SET run_at = created_at, wake_at = created_at")
    await make_node().start()
    await until(lambda: db.fetchval("SELECT every(lane IS NOT NULL) FROM bikesched_jobs"))
    for reference in ("urgent", "other name"):
        assert await released_up_to(await release_of(reference)) < 6000
    last_of_flood = await db.fetchval("SELECT max(xmin::text::bigint) FROM bikesched_jobs WHERE name = 'flood'")
    assert await release_of("same lane") == last_of_flood
