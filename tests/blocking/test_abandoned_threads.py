"""Nothing overlaps a thread that has outlived its timeout or its node's `stop()`."""

import asyncio

import pytest

from bikesched import JobFailed, Limit, Retry
from bikesched._run import blocking_handlers
from tests.support.nodes import ONCE, reaches
from tests.support.waiting import until

ONE = Limit("one thread", concurrency=1)
PATIENT = Retry(attempts=1000, delay=0.01, factor=1, jitter=0)


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(blocking_handlers, "GRACE", 0.01)


class Work(list):
    """Notes each call's label, and whether the first call, which waits for the gate, was still running."""

    def __init__(self, gate):
        self.gate = gate

    def __call__(self, label) -> None:
        self.append((label, bool(self) and not self.gate.is_set()))
        if len(self) == 1:
            self.gate.wait(60)

    def declare(self, node, form, step=None, **options):
        async def with_step(job):
            await job.step("work", self, job.payload, **step or {})

        node.handler("job", **options)(with_step if form == "step" else lambda job: self(job.payload))
        return node

    async def finish(self):
        await asyncio.sleep(0.2)  # time for a wrong start
        self.gate.set()

    @property
    def overlaps(self):
        return [label for label, overlapped in self if overlapped]


@pytest.fixture
def work(gate):
    return Work(gate)


async def has_abandoned_a_thread(node):
    return (await node.health()).reasons


@pytest.mark.parametrize(
    ("options", "keys", "retry"),
    [
        ({"concurrency": 1}, {}, PATIENT),
        ({"group_concurrency": 1}, {"group": "g"}, ONCE),
        ({}, {"unique_key": "k"}, ONCE),
    ],
)
async def test_the_next_job_waits_for_a_thread_that_outlives_its_steps_timeout(node, work, options, keys, retry):
    work.declare(node, "step", {"timeout": 0.1, "retry": retry}, **options)
    await node.schedule("job", 1, **keys)
    await until(lambda: has_abandoned_a_thread(node))
    second = await node.schedule("job", 2, **keys)
    await work.finish()
    await second.result(20)
    assert work.overlaps == []


@pytest.mark.parametrize("form", ["step", "def", "abort"])
async def test_another_node_waits_for_a_thread_that_outlives_its_timeout(make_node, db, work, form):
    first, second = make_node(), make_node(queues=["other"])
    for node in (first, second):
        retry = Retry(attempts=5, delay=3600)
        step = {"timeout": 0.1 if node is first else 20, "retry": retry, "abort": work if form == "abort" else None}
        work.declare(node, "def" if form == "def" else "step", step, retry=retry,
                     run_timeout=step["timeout"] if form == "def" else None)  # fmt: skip
    await first.start()
    handle = await first.schedule("job", 1)
    await until(lambda: work)
    await reaches(handle, "scheduled" if form == "def" else "waiting")
    await first.stop()  # which leaves the thread running
    await db.execute("UPDATE bikesched_jobs SET queue = 'other'")
    await second.start()
    await (second.job(handle.id).cancel() if form == "abort" else second.admin.run_now(id=handle.id))
    await reaches(second.job(handle.id), "running")
    await work.finish()
    await reaches(second.job(handle.id), "cancelled" if form == "abort" else "succeeded")
    assert (len(work), work.overlaps) == (2, [])


async def test_attempts_time_out_while_they_wait_for_another_nodes_thread(make_node, work):
    first = work.declare(make_node(shutdown_timeout=0), "step")
    second = work.declare(make_node(), "step", {"timeout": 0.05, "retry": ONCE})
    async with first:
        job_id = (await first.schedule("job", 1)).id
        await until(lambda: work)
    async with second:
        with pytest.raises(JobFailed, match="timeout"):
            await second.job(job_id).result(20)
    assert len(work) == 1


@pytest.mark.parametrize(
    ("form", "step", "options"),
    [("def", None, {"concurrency": 1}), ("step", None, {"concurrency": 1}), ("step", {"limits": ONE}, {})],
)
async def test_a_thread_keeps_its_place_after_its_node_has_stopped(make_node, db, work, form, step, options):
    first, second = (work.declare(make_node(shutdown_timeout=0), form, step, **options) for _ in range(2))
    async with first:
        job_id = (await first.schedule("job", 1)).id
        await until(lambda: work)
    async with second:
        handles = [second.job(job_id), await second.schedule("job", 2)]
        await work.finish()
        await asyncio.gather(*(handle.result(20) for handle in handles))
        assert ((await handles[0].info()).attempt, work.overlaps) == (1, [])
    await until(lambda: db.fetchval("SELECT bool_and(stopped) FROM bikesched_nodes"))
    assert not await db.fetch("TABLE bikesched_abandoned_threads")


async def test_a_stopped_node_frees_the_places_of_each_thread_when_that_one_ends(make_node, gate):
    began, short = [], type(gate)()

    def block(key) -> None:
        began.append(key)
        (short if key == "short" else gate).wait(60)

    async def work(job):
        await job.step("block", block, job.payload, limits=ONE.of(job.payload))

    first, second = make_node(shutdown_timeout=0), make_node()
    for node in (first, second):
        node.handler("job", concurrency=5)(work)
    async with first:
        ids = [handle.id for handle in await first.schedule_many("job", ["short", "long"])]
        await until(lambda: len(began) == 2)
    async with second:
        short.set()
        await second.job(ids[0]).result(20)
        long = second.job(ids[1])
        assert (await long.info()).state == "running"
        assert [(each.key, each.running) for each in await second.admin.limits(name=ONE) if each.running] == [
            ("long", 1)
        ]
        assert began.count("long") == 1
        await long.cancel(compensate=False)
        await reaches(long, "cancelled")


STOPS_AND_LIVES_ON = """
import asyncio, signal, sys, threading, time
from bikesched import Bikesched

app, began = Bikesched(sys.argv[1], shutdown_timeout=0, node_timeout=float(sys.argv[2])), threading.Event()

@app.handler("job", concurrency=1)
async def work(job):
    await job.step("work", lambda: began.set() or time.sleep(600))

async def main():
    async with app:
        await app.schedule("job", 1)
        await asyncio.to_thread(began.wait)

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
asyncio.run(main())
print("loop closed")
time.sleep(600)
"""


@pytest.mark.parametrize(("ending", "node_timeout"), [("terminate", 600), ("kill", 2)])
async def test_the_place_is_kept_until_the_process_ends(make_node, dsn, db, spawn, ending, node_timeout):
    process = spawn("-c", STOPS_AND_LIVES_ON, dsn, node_timeout)
    await process.wait_for_output("loop closed", 60)
    node, calls = make_node(), []
    node.handler("job", concurrency=1)(lambda job: calls.append(job.attempt))
    async with node:
        await asyncio.sleep(0.2)  # time for a wrong start
        assert (await db.fetchval("SELECT state FROM bikesched_jobs"), calls) == ("running", [])
        getattr(process, ending)()
        await reaches(node.job(await db.fetchval("SELECT id FROM bikesched_jobs")), "succeeded")
    assert calls == [1]
