"""Streams through the blocking face, admin, the harness and the metrics."""

import ast
import asyncio

import pytest
from prometheus_client import CollectorRegistry

from bikesched import Bikesched, InvalidArgument, Retry, current_step
from bikesched.contrib import prometheus
from bikesched.testing import Harness
from tests.steps.helpers import PATIENCE, start
from tests.streams.reading import STATUS, TOKENS, read, say, story
from tests.support.nodes import node_of
from tests.support.waiting import until


async def handler(job):
    await job.step("talk", say, "a", "b", "c")
    for n in range(3):
        await job.emit(f"status-{n}", STATUS, n)


async def test_the_blocking_face_reads(node):
    job_id = (await start(node, handler)).id

    def blocking():
        handle = node.sync.job(job_id)
        first, *rest = handle.stream(TOKENS)
        assert list(handle.stream(TOKENS, after=first.cursor)) == rest
        with pytest.raises(InvalidArgument):
            handle.stream(TOKENS, after="nonsense")
        next(handle.stream(TOKENS))  # dropped half-way
        return story([first, *rest]), handle.latest(STATUS), story(node.sync.admin.follow(job_id, "tokens"))

    assert await asyncio.to_thread(blocking) == (["a", "b", "c"], 2, ['"a"', '"b"', '"c"'])
    await until(lambda: not node_of(node).feeds.readers)


async def test_admin_describes_streams_and_metrics_count_their_items(node):
    prometheus.instrument(node, registry := CollectorRegistry())
    handle = await start(node, handler)
    await handle.result(PATIENCE)
    status, tokens = await node.admin.streams(handle.id, recent=2)
    assert (status.name, status.keep, status.count, story(status.recent)) == ("status", 1, 1, ["2"])
    assert (tokens.keep, tokens.count, story(tokens.recent)) == (None, 3, ['"b"', '"c"'])
    assert tokens.cursor == tokens.recent[-1].cursor == (await read(handle))[-1].cursor
    assert [stream.recent for stream in await node.admin.streams(handle.id)] == [(), ()]
    for stream in ("tokens", "status"):
        labels = {"name": "handler", "stream": stream}
        assert await asyncio.to_thread(registry.get_sample_value, "bikesched_stream_items_total", labels) == 3


async def test_the_harness_settles_with_all_items_stored_and_replays_repeat_none(dsn):
    async def flaky():
        await say(f"try {current_step().attempt}")
        if current_step().attempt == 1:
            raise ConnectionError

    bikesched = Bikesched()

    @bikesched.handler("slow")
    async def slow(job):
        await handler(job)
        await job.step("flaky", flaky, retry=Retry(delay=3600, jitter=0))

    async with Harness(bikesched, dsn=dsn, replay=True) as harness:
        handle = await bikesched.schedule(slow)
        await harness.settle()
        assert (await handle.latest(TOKENS), await handle.latest(STATUS)) == ("c", 2)
        await harness.advance(3600)
        assert story(await read(handle)) == ["a", "b", "c", "try 2"]


async def test_items_pass_through_the_serializer(make_node, db):
    class Reversed:
        def dump(self, value, annotation):
            return repr(value)[::-1]

        def load(self, text, annotation):
            return ast.literal_eval(text[::-1])

    async def secretive(job):
        await job.step("talk", say, "secret")

    async with make_node(serializer=Reversed()) as node:
        assert story(await read(await start(node, secretive))) == ["secret"]
    assert "terces" in await db.fetchval("SELECT items FROM bikesched_stream_items")
