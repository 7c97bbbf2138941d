"""A wait through a handle is refused if it would keep the other job from ever ending."""

import pytest

from bikesched import Bikesched, JobFailed, Limit, Rate
from bikesched._run import handle_waits
from bikesched._store.jobs import JobStore
from tests.steps.helpers import PATIENCE, start
from tests.streams.reading import TOKENS, read, say, story, take
from tests.support.waiting import until

WAITS = {
    "stream": lambda handle: read(handle),
    "watch": lambda handle: to_the_end(handle.watch()),
    "result": lambda handle: handle.result(),
}


async def to_the_end(items):
    return [item async for item in items]


async def spawn_and_await(job, child, payload, detach=False):
    await (await job.spawn("child", child, payload, detach=detach)).result()


STARTS = {
    "call": lambda job, child, payload: job.call("child", child, payload),
    "map": lambda job, child, payload: job.map("child", child, [payload] * 2),
    "spawn": spawn_and_await,
    "detached": lambda job, child, payload: spawn_and_await(job, child, payload, detach=True),
    "grandchild": lambda job, child, payload: job.call("child", "middle", payload),
}


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(handle_waits, "CHECK_EVERY", 0.02)


@pytest.mark.parametrize("way", WAITS)
async def test_a_child_cannot_wait_for_a_job_that_waits_for_it(node, producer, way):
    @node.handler("child")
    async def child(job):
        await WAITS[way](producer.job(job.payload))

    @node.handler("middle")
    async def middle(job):
        await job.call("child", child, job.payload)

    @node.handler("parent")
    async def parent(job):
        await STARTS[job.payload](job, child, str(job.id))

    for handle in await node.schedule_many(parent, list(STARTS)):
        with pytest.raises(JobFailed, match="is waiting for this job"):
            await handle.result(PATIENCE)


async def test_a_thread_cannot_wait_for_a_job_that_waits_for_it(node):
    child = node.handler("child")(lambda job: list(node.sync.job(job.payload).stream(TOKENS)))

    async def parent(job):
        await job.call("child", child, str(job.id))

    with pytest.raises(JobFailed, match="is waiting for this job"):
        await (await start(node, parent)).result(PATIENCE)


async def test_a_child_reads_what_its_waiting_parent_has_emitted(node):
    @node.handler("child")
    async def child(job) -> list[str]:
        return story(await take(node.job(job.payload).stream(TOKENS), 2))

    async def parent(job):
        await job.step("talk", say, "one", "two")
        return await job.call("child", child, str(job.id))

    assert await (await start(node, parent)).result(PATIENCE) == ["one", "two"]


async def test_a_child_follows_a_parent_that_does_not_wait_for_it(node, monkeypatch):
    answers, children, ask = [], [], JobStore.is_awaited_by

    async def noted(*arguments):
        answers.append(await ask(*arguments))
        return answers[-1]

    monkeypatch.setattr(JobStore, "is_awaited_by", noted)

    @node.handler("child")
    async def child(job) -> list[str]:
        return story(await read(node.job(job.payload)))

    async def parent(job):
        children.append((await job.spawn("child", child, str(job.id))).id)
        await job.wait_for_event("go", "go", "now")
        await job.step("talk", say, "one")

    await start(node, parent)
    await until(lambda: len(answers) > 2)
    await node.publish("go", "now")
    assert await node.job(children[0]).result(PATIENCE) == ["one"]


def await_result(dsn, job_id):
    Bikesched(dsn).sync.job(job_id).result()


async def test_a_worker_process_cannot_wait_for_another_job(node, dsn):
    other = await node.schedule("unhandled", None)

    async def handler(job):
        await job.step("wait", await_result, dsn, other.id, process=True)

    with pytest.raises(JobFailed, match="would hold a worker process"):
        await (await start(node, handler)).result(PATIENCE)


@pytest.mark.parametrize("way", WAITS)
async def test_a_step_cannot_wait_for_another_job_while_it_has_a_place_in_a_limit(node, producer, way):
    places, rate = Limit("endless-places", concurrency=1), Limit("endless-rate", rate=Rate(100, per=1))
    other = await node.schedule(node.handler("other")(lambda job: None), None)

    async def wait():
        await WAITS[way](producer.job(other.id))

    @node.handler("waiter")
    async def waiter(job):
        await job.step("wait", wait, limits=places if job.payload else rate)

    holding, paying = await node.schedule_many(waiter, [True, False])
    await paying.result(PATIENCE)
    with pytest.raises(JobFailed, match="would hold a place in a limit"):
        await holding.result(PATIENCE)
