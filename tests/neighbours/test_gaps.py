"""When a lane's cursor goes back, claims must not walk over the jobs that have run, nor miss one that has not."""

from random import Random

import pytest

from bikesched._model.limits import NO_LIMITS
from bikesched._node.dispatch.lanes import Lanes
from bikesched._node.dispatch.passed_jobs import PassedJobs
from bikesched._store.dispatch import Answer
from bikesched._store.lanes import PAST_ALL, LaneKey, due_time
from tests.neighbours.locking import locking
from tests.stress.job_kinds import index_reads
from tests.support.databases import dsn_with
from tests.support.nodes import node_of
from tests.support.waiting import until

LANES = [str(LaneKey(name, "default", 0, "first")) for name in "ab"]


def sort_key(second, number):
    return bytes(4) + (second * 10**6).to_bytes(8) + number.to_bytes(16)


def has_gap(node):
    return any(lane.gap for lane in node_of(node).worker.dispatcher.lanes._lanes.values())


class Model:
    """One node's lanes, before a database whose notifications and answers come late."""

    def __init__(self, random):
        self.random, self.lanes, self.clock, self.made = random, Lanes(lambda name, queue: NO_LIMITS), 1000, 0
        self.jobs = {lane: [] for lane in LANES}
        self.notifications, self.answers, self.gaps_skipped = [], [], 0

    def step_clock(self):
        self.clock += self.random.choice([-20, -3, 1, 3, 20])

    def schedule(self):
        lane, due, self.made = self.random.choice(LANES), self.clock - self.random.choice([0, 0, 5]), self.made + 2
        self.jobs[lane] += [sort_key(due, self.made - 1), sort_key(self.clock, self.made)]
        last = self.random.choice([PAST_ALL, *[sort_key(self.clock, 2**128 - 1)] * 5])
        self.notifications.append((lane, sort_key(due, 0), last))

    def notify(self):
        if self.notifications:
            self.lanes.announce(*self.notifications.pop(0))

    def claim(self):
        if len(self.answers) == 2 or not (request := self.lanes.request(lambda *_: (3, False), 1e9, lambda _: True)):
            return
        claim = request.claim([])
        ranges = list(zip(claim.lanes, claim.cursors, claim.last_keys or [None] * len(claim.lanes), strict=True))

        def within(lane, first, last):
            return [key for key in self.jobs[lane] if first <= key <= (last or PAST_ALL)]

        found = sorted((key, each[0]) for each in ranges for key in within(*each) if key <= claim.cutoff)[:3]
        for key, lane in found:
            self.jobs[lane].remove(key)
        jobs = [{"lane": claim.lanes.index(lane) + 1, "created_at": 0} for _, lane in found]
        cursors = [min(within(*each), default=None) for each in ranges]
        self.answers.append((request, Answer(jobs, cursors, [None] * len(ranges))))
        self.gaps_skipped += len(request.gaps)

    def answer(self):
        if self.answers:
            self.lanes.update(*self.answers.pop(self.random.randrange(len(self.answers))), 0)


@pytest.mark.parametrize("seed", range(3))
def test_no_job_is_left_in_a_gap(seed):
    model = Model(Random(seed))
    for _ in range(40):
        for action in model.random.choices(["step_clock", "schedule", "notify", "claim", "answer"], k=60):
            getattr(model, action)()
        while model.notifications or model.answers or model.claim() or model.answers:
            model.notify()
            model.answer()
        assert model.jobs == {lane: [] for lane in LANES}
    assert model.gaps_skipped > 20


def test_a_locked_job_is_passed_at_once_only_if_its_lane_has_moved_on():
    key = sort_key(1000, 1)
    assert PassedJobs().next_cursor(key, key, 0, [due_time(key) + 0.1]) == key
    assert PassedJobs().next_cursor(key, key, 0, [due_time(key) + 1]) > key


async def test_jobs_that_come_one_by_one_behind_a_locked_one_read_no_dead_entries(
    make_node, producer, dsn, db, monkeypatch
):
    monkeypatch.setattr("bikesched._node.dispatch.passed_jobs.PASS_AFTER", 0)
    node = make_node(poll_interval=3600, listen_dsn=dsn_with(dsn, application_name="listener"))

    @node.handler("job")
    async def nothing(job):
        pass

    async with locking(dsn, first := await producer.schedule("job")):
        await producer.schedule_many("job", range(2000))
        await db.execute("DELETE FROM bikesched_jobs WHERE id <> $1", first.id)
        await node.start()
        await until(lambda: has_gap(node))
        before = await index_reads(dsn, "public", "bikesched_jobs_claimable")
        for _ in range(10):
            await (await producer.schedule("job")).result(20)
        assert await index_reads(dsn, "public", "bikesched_jobs_claimable") - before < 2000
    await first.result(20)


async def test_a_locked_job_before_a_gap_does_not_take_the_only_slot_from_those_behind_it(make_node, producer, dsn):
    node = make_node(slots=1, poll_interval=3600)

    @node.handler("job")
    async def nothing(job):
        pass

    async with locking(dsn, first := await producer.schedule("job")):
        await node.start()
        for _ in range(2):
            await until(lambda: has_gap(node))
            await (await producer.schedule("job")).result(20)
    await first.result(20)
