"""A busy node claims jobs before it has slots for them."""

import asyncio
from functools import partial

import pytest

from bikesched import Rate, RunEnded
from tests.support.nodes import is_dispatching, reaches
from tests.support.waiting import until

SLOTS, QUICK_JOBS, SLOW_JOBS = 40, 1000, 300


class Backlog:
    """Quick jobs, and behind them slow ones that hold their slots until `go_on` is set."""

    def __init__(self, node):
        self.node, self.go_on = node, asyncio.Event()
        self.started, self.inside, self.released = [], set(), set()
        node.observe(self._note)

    async def start(self, producer, **limits):
        self.node.handler("job", **limits)(self._handle)
        self.handles = await producer.schedule_many("job", range(QUICK_JOBS))
        slow = range(QUICK_JOBS, QUICK_JOBS + SLOW_JOBS)
        self.handles += await producer.schedule_many("job", slow, start_within=600, group="slow")
        await self.node.start()
        await until(lambda: len(self.inside) >= SLOTS)

    async def finish(self):
        self.go_on.set()
        await asyncio.gather(*(handle.result(20) for handle in self.handles))
        assert sorted(self.started) == [(number, 1) for number in range(QUICK_JOBS + SLOW_JOBS)]

    async def _handle(self, job):
        self.started.append((job.payload, job.attempt))
        if job.payload >= QUICK_JOBS:
            self.inside.add(job.payload)
            await self.go_on.wait()

    def _note(self, record):
        if isinstance(record, RunEnded) and record.outcome == "released":
            self.released.add(record.job_id)


@pytest.fixture
def backlog(make_node, monkeypatch):
    monkeypatch.setattr("bikesched._node.dispatch.prefetch.HORIZON", 60)  # so that a loaded machine counts as quick too
    return Backlog(make_node(slots=SLOTS))


async def running(db):
    return await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE state = 'running'")


async def has_running(db, count):
    return await running(db) == count


async def test_slots_hold_when_slow_handlers_follow_quick_ones(backlog, producer, db, monkeypatch):
    await backlog.start(producer)
    await until(lambda: backlog.released)
    monkeypatch.undo()
    await until(partial(has_running, db, SLOTS))
    assert len(backlog.inside) == SLOTS
    await backlog.finish()


async def test_a_job_that_was_handed_back_unstarted_keeps_its_start_within(backlog, producer, db):
    await backlog.start(producer)
    # On a loaded machine, quick jobs are handed back too, and so are slow ones that then get a slot.
    unstarted = {handle.id for n, handle in enumerate(backlog.handles) if n >= QUICK_JOBS and n not in backlog.inside}
    job_id = (await until(lambda: backlog.released & unstarted)).pop()
    await backlog.node.stop()
    assert await db.fetchval("SELECT wake_at = start_by FROM bikesched_jobs WHERE id = $1", job_id)


async def test_a_pause_reaches_the_jobs_that_wait_for_a_slot(backlog, producer, db, monkeypatch):
    monkeypatch.setattr("bikesched._node.dispatch.slots.PREFETCH_TIMEOUT", 3600)
    await backlog.start(producer)

    async def more_than_slots():
        return await running(db) > SLOTS and not is_dispatching(backlog.node)

    await until(more_than_slots)
    await producer.queue("default").pause()
    await until(partial(has_running, db, SLOTS))
    await producer.queue("default").resume()
    await backlog.finish()


async def test_a_name_with_a_limit_is_not_prefetched(backlog, producer, db):
    await backlog.start(producer, concurrency=1000)
    await reaches(backlog.handles[QUICK_JOBS - 1], "succeeded")
    await until(lambda: not is_dispatching(backlog.node))
    assert await running(db) == SLOTS
    await backlog.finish()
    assert not backlog.released


async def test_slow_handlers_that_end_together_are_no_reason_to_prefetch(backlog, producer):
    @backlog.node.handler("slow")
    async def slow(job):
        await asyncio.sleep(0.2)

    handles = await producer.schedule_many("slow", [None] * 4 * SLOTS)
    await backlog.node.start()
    await asyncio.gather(*(handle.result(20) for handle in handles))
    assert not backlog.released


@pytest.mark.parametrize("limit", [{"rate": Rate(5, per=600)}, {"group_rate": Rate(5, per=600)}])
async def test_a_new_limit_holds_for_jobs_that_were_handed_back_unstarted(backlog, make_node, producer, db, limit):
    await backlog.start(producer)
    await until(lambda: len(backlog.released) > 5)
    await backlog.node.stop()
    # Slow jobs can overtake a batch of quick ones, which are in no group and so have no group's rate.
    overtaken = set(range(QUICK_JOBS)) - {number for number, _ in backlog.started}
    await asyncio.gather(*(backlog.handles[number].cancel() for number in overtaken))
    successor, starts = make_node(), []

    @successor.handler("job", **limit)
    async def job(job):
        starts.append(job.payload)  # those that were interrupted start again, and count too

    await successor.start()
    await until(lambda: len(starts) >= 5)
    await until(lambda: not is_dispatching(successor))
    await until(partial(has_running, db, 0))
    assert len(starts) == 5
