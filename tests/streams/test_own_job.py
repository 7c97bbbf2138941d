"""A job that would wait for its own end is refused."""

import asyncio

import pytest

from bikesched import Bikesched, JobFailed, current_job
from tests.steps.helpers import PATIENCE, start
from tests.streams.reading import TOKENS, read, say, story

CALLS = {
    "stream": lambda client, job_id: client.job(job_id).stream(TOKENS),
    "watch": lambda client, job_id: client.job(job_id).watch(),
    "follow": lambda client, job_id: client.admin.follow(job_id, TOKENS),
}


async def refused(handle):
    with pytest.raises(JobFailed, match="the job itself cannot use it"):
        await handle.result(PATIENCE)
    info = await handle.info()
    assert {info.attempt, *(step.attempts for step in info.steps)} == {1}


@pytest.mark.parametrize("where", ["handler", "step", "thread"])
async def test_a_job_cannot_follow_or_watch_itself(node, producer, where):
    async def to_the_end(call):
        async for _ in CALLS[call](producer, current_job().id):
            pass

    def blocking(call):
        list(CALLS[call](node.sync, current_job().id))

    @node.handler("introspect")
    async def introspect(job):
        if where == "handler":
            await to_the_end(job.payload)
        await job.step("read", blocking if where == "thread" else to_the_end, job.payload)

    await asyncio.gather(*map(refused, await node.schedule_many(introspect, list(CALLS))))


def await_own_result(dsn):
    Bikesched(dsn).sync.job(current_job().id).result()


async def test_a_worker_process_cannot_await_its_own_job(node, dsn):
    async def handler(job):
        await job.step("wait", await_own_result, dsn, process=True)

    await refused(await start(node, handler))


async def test_a_job_reads_its_own_latest_item_and_follows_another_job(node):
    @node.handler("relay")
    async def relay(job) -> list[str]:
        await job.step("talk", say, "own")
        others = story(await read(node.job(job.payload))) if job.payload else []
        return [await node.job(job.id).latest(TOKENS), *others]

    first = await node.schedule(relay, None)
    assert await (await node.schedule(relay, str(first.id))).result(PATIENCE) == ["own", "own"]
