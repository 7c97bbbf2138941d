"""Many children in one step."""

import asyncio
import itertools

from bikesched import Job, JobFailed
from tests.steps.helpers import PATIENCE, declare, error_of, refuse, result_of, start
from tests.support.waiting import until


async def square(job: Job[int]) -> int:
    if job.payload < 0:
        await refuse("negative")
    if job.payload == 999:
        await job.sleep("long", 600)
    await asyncio.sleep(job.payload % 7 / 1000)
    return job.payload**2


def states(db):
    return db.fetchval("SELECT array_agg(state ORDER BY position) FROM bikesched_jobs WHERE name = 'square'")


async def test_results_come_in_input_order_and_the_parent_wakes_once(node):
    runs = []

    async def parent(job):
        runs.append(1)
        assert await job.map("none", child, []) == []
        return await job.map("squares", child, (n for n in range(500)))

    child = declare(node, square)
    handle = await start(node, parent)
    assert await handle.result(PATIENCE) == [n * n for n in range(500)]
    assert len(runs) == len((await handle.info()).steps) == 2


async def test_parallelism_bounds_the_children_that_are_under_way(node):
    under_way, sizes = set(), []

    async def child(job):
        under_way.add(job.payload)
        sizes.append(len(under_way))
        await job.sleep("pause", 0.03)
        under_way.remove(job.payload)

    async def parent(job):
        return await job.map("all", "child", range(12), parallelism=3)

    declare(node, child)
    assert await result_of(node, parent) == [None] * 12
    assert max(sizes) == 3


async def test_the_first_failure_raises_and_cancels_the_rest(node, db):
    async def parent(job):
        try:
            await job.map("squares", "square", [999, -1, 2], parallelism=2)
        except JobFailed as failure:
            return failure.error.message

    async def all_ended():
        return await states(db) == ["cancelled", "failed", "cancelled"]

    declare(node, square)
    assert await result_of(node, parent) == "negative"
    await until(all_ended)


async def test_a_child_that_must_be_unwound_stops_the_map_before_the_rest_have_run(make_node, db):
    async def parent(job):
        await job.map("squares", "square", [-1, *[6] * 500])

    async def dead_letter(job, error): ...

    node = make_node(slots=1)
    node.on_failure(declare(node, square))(dead_letter)
    await node.start()
    assert (await error_of(await start(node, parent))).type == "JobFailed"
    assert (await states(db)).count("cancelled") > 250


async def test_failures_can_be_put_in_the_list(node):
    async def parent(job):
        two, failure, three = await job.map("squares", "square", [2, -1, 3], return_exceptions=True, parallelism=1)
        return [two, isinstance(failure, JobFailed), three]

    declare(node, square)
    assert await result_of(node, parent) == [4, True, 9]


async def test_a_timeout_cancels_the_children(node, db):
    async def parent(job):
        await job.map("squares", "square", [999, 999], timeout=0.1, parallelism=1)

    declare(node, square)
    assert (await error_of(await start(node, parent))).type == "WaitTimeout"
    assert await states(db) == ["cancelled"] * 2


async def test_bad_input_names_the_step_creates_no_child_and_undoes_what_was_done(node, db):
    child = declare(node, square)
    mistakes = [
        (lambda job: job.call("bad", child, "two"), "payload"),
        (lambda job: job.spawn("bad", child, object()), "payload"),
        (lambda job: job.map("bad", child, [1, 2, "three"]), "payload"),
        (lambda job: job.map("bad", child, itertools.count()), "more than 100,000"),
        (lambda job: job.map("bad", child, "123"), "a list"),
        (lambda job: job.map("bad", child, [1], parallelism=0), "parallelism"),
        (lambda job: job.call("bad", child, 1, priority="high"), "priority"),
        (lambda job: job.step("bad", object), "the result"),
    ]
    undone = []

    async def parent(job):
        await job.step("book", int, job.payload, compensate=undone.append)
        await mistakes[job.payload][0](job)

    handles = await node.schedule_many(declare(node, parent), range(len(mistakes)))
    for handle, (_, cause) in zip(handles, mistakes, strict=True):
        message = (await error_of(handle)).message
        assert "step 'bad'" in message
        assert cause in message
        assert (await handle.info()).attempt == 1
    assert sorted(undone) == list(range(len(mistakes)))
    assert await states(db) is None
