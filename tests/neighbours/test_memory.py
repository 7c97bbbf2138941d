"""Large results of steps and children are read a few at a time, outside the inbox, within the node's memory."""

import asyncio

import pytest

from bikesched import Job
from bikesched._base import budget
from tests.neighbours.locking import holding
from tests.support.nodes import node_of, reaches
from tests.support.waiting import until

KB = 1000


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(budget, "PER_CLASS", 1000 * KB)


@pytest.fixture
def family(node):
    """A parent that maps over large results, and then waits. Returns how often each child has run."""
    runs = []

    async def text(letter) -> str:
        runs.append(letter)
        return f'{letter}"é{runs.count(letter)}' * (1 if letter == "s" else 20 * KB)

    @node.handler("child")
    async def child(job: Job[str]) -> str:
        return await job.step("text", text, job.payload)

    @node.handler("parent")
    async def parent(job: Job[None]) -> list[tuple[str, int]]:
        results = await job.map("children", child, ["a", "s", "b"])
        await job.wait_for_event("go", "go", 1)
        return [(result[:4], len(result)) for result in results]

    return runs


@pytest.mark.parametrize("change", [None, "delete", "retry"])
async def test_large_results_of_children_are_not_copied_and_every_replay_sees_the_same(node, db, family, change):
    handle = await node.schedule("parent")
    await until(lambda: db.fetchval("SELECT true FROM bikesched_jobs WHERE 'go' = ANY (awaiting)"))
    assert await db.fetchval("SELECT sum(octet_length(result)) FROM bikesched_steps WHERE job_id = $1", handle.id) < KB
    child = node.job(await db.fetchval("SELECT id FROM bikesched_jobs WHERE position = 0"))
    if change == "delete":
        await db.execute("DELETE FROM bikesched_jobs WHERE id = $1", child.id)
    elif change == "retry":
        await child.retry(from_step="text", later="keep")
        assert (await child.result(20)).startswith('a"é2')
    await node.publish("go", 1)
    assert [tuple(each) for each in await handle.result(20)] == [('a"é1', 80 * KB), ('s"é1', 4), ('b"é1', 80 * KB)]


@pytest.mark.parametrize("source", ["step", "event", "event that came first"])
async def test_runs_wait_for_memory_without_a_slot(make_node, small_budget, source):
    node, go, holders = make_node(slots=4), asyncio.Event(), []

    async def large() -> str:
        return "x" * 600 * KB

    @node.handler("holds")
    async def holds(job: Job[str]) -> int:
        text = await job.step("large", large) if source == "step" and job.payload == "large" else ""
        text += await job.wait_for_event("news", "news", job.payload)
        if job.payload == "large":
            holders.append(job.id)
            await go.wait()
        return len(text)

    await node.start()
    news = "" if source == "step" else await large()
    await node.queue("default").pause()
    *handles, other = await node.schedule_many("holds", ["large"] * 10 + ["medium"])
    if source == "event that came first":
        await node.publish("news", "large", news)
        await node.queue("default").resume()
    else:
        await node.queue("default").resume()
        for handle in handles:
            await reaches(handle, "waiting")
        await node.publish("news", "large", news)
    await until(lambda: len(holders) >= 2 and len(node_of(node).running_jobs()) >= 10)
    await node.publish("news", "medium", "x" * 40 * KB)
    assert await other.result(20) == 40 * KB
    assert len(holders) == 2
    await handles.pop(next(n for n, handle in enumerate(handles) if handle.id not in holders)).cancel()
    go.set()
    assert [await handle.result(20) for handle in handles] == [600 * KB] * 9
    await until(lambda: not node_of(node).context.steps.memory.budget.held)


async def test_a_node_starts_and_works_while_the_inbox_is_stuck(make_node, dsn):
    async def plain(job: Job[None]) -> int:
        return 1

    earlier, node = make_node(), make_node()
    for each in (earlier, node):
        each.handler("plain")(plain)
    await earlier.start()
    await earlier.stop()
    async with holding(dsn, "SELECT bikesched_lock('turns')"):
        await asyncio.wait_for(node.start(), 20)
        assert await (await node.schedule("plain")).result(20) == 1
