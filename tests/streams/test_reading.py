"""Cursors, many readers, and what happens to a stream's job."""

import asyncio

import pytest

from bikesched import InvalidArgument, JobNotFound, SerializationError, Stream, UsageError, WrongType, current_step
from bikesched._node.services import feeds
from tests.node.test_pooler import pooled  # noqa: F401 (a fixture)
from tests.steps.helpers import PATIENCE, start
from tests.streams.reading import STATUS, TOKENS, read, say, story, take
from tests.stress.servers import PGBOUNCER
from tests.support.nodes import node_of, reaches
from tests.support.waiting import until

ROWS = """SELECT (SELECT count(*) FROM bikesched_streams) + (SELECT count(*) FROM bikesched_stream_items)
               + (SELECT count(*) FROM bikesched_stream_verdicts)"""


async def talker(node):
    """Starts a job that emits what is put in the queue, and ends at None."""
    words = asyncio.Queue()

    async def talk():
        while (word := await words.get()) is not None:
            await say(word)

    async def handler(job):
        await job.step("talk", talk)

    return await start(node, handler), words


async def ended(node, *words):
    async def handler(job):
        await job.step("talk", say, *words)

    handle = await start(node, handler)
    await handle.result(PATIENCE)
    return handle


async def test_a_reader_goes_on_from_any_cursor_across_chunks_and_pages(node):
    words = [f"{n} {'é' * 3000}" for n in range(200)]
    handle = await ended(node, *words)
    items = await read(handle)
    assert story(items) == words
    for n in (0, 20, 21, 22, 198, 199):
        assert await read(handle, after=items[n].cursor) == items[n + 1 :]


async def test_text_arrives_as_it_was_emitted(node):
    words = ["", "\0", '"\\', "\n\t", "🚲", "null"]
    assert story(await read(await ended(node, *words))) == words


async def test_cursors_are_checked(node):
    handle = await ended(node, "a", "b")
    first, _ = items = await read(handle)
    assert story(await read(await node.schedule("handler"), after=first.cursor)) == ["a", "b"]
    assert await read(handle, after="") == items
    assert await read(handle, after=f" {first.cursor.upper()}\n") == items[1:]
    for bad in ("1", first.cursor[:-1], first.cursor + "0", "\0"):
        with pytest.raises(InvalidArgument, match="after must be the cursor of an item"):
            handle.stream(TOKENS, after=bad)
    with pytest.raises(WrongType, match="after must be a cursor"):
        handle.stream(TOKENS, after=first)
    with pytest.raises(InvalidArgument, match="cursor of another stream"):
        handle.stream(STATUS, after=first.cursor)
    with pytest.raises(InvalidArgument, match="has not given out"):
        await read(handle, after=first.cursor[:-2] + "ff")


async def test_a_stored_item_that_no_longer_fits_is_named_and_can_be_skipped(node):
    async def handler(job):
        for n, value in enumerate([1, "two", 3]):
            await job.emit(f"item-{n}", Stream("numbers"), value)

    handle, numbers = await start(node, handler), Stream("numbers", int)
    with pytest.raises(SerializationError, match="an item of stream 'numbers'") as caught:
        await read(handle, numbers)
    assert story(await read(handle, numbers, after=str(caught.value).split("'")[-2])) == [3]


async def test_readers_in_another_process_share_their_reads_and_a_slow_one_causes_none(node, producer, monkeypatch):
    reads, read_streams = [], feeds.read_streams
    monkeypatch.setattr(feeds, "read_streams", lambda session, keys: reads.extend(keys) or read_streams(session, keys))
    handle, words = await talker(node)
    slow, *readers = [producer.job(handle.id).stream(TOKENS) for _ in range(501)]
    words.put_nowait("first")
    await take(slow, 1)
    for word in ("first", "second", "third"):
        assert {item.value for [item] in await asyncio.gather(*(take(reader, 1) for reader in readers))} == {word}
        words.put_nowait({"first": "second", "second": "third"}.get(word))
    assert len(reads) < 50
    await asyncio.gather(*(reader.aclose() for reader in readers))
    await handle.result(PATIENCE)
    assert story([item async for item in slow]) == ["second", "third"]
    assert not node_of(producer).feeds.by_job


@pytest.mark.skipif(PGBOUNCER is None, reason="PgBouncer is not installed")
async def test_a_reader_follows_behind_a_pooler_with_no_notifications(pooled, make_node):  # noqa: F811
    async with make_node(pooled) as worker, make_node(pooled, work=False) as client:
        handle, words = await talker(worker)
        reader = client.job(handle.id).stream(TOKENS)
        for word in "abc":
            words.put_nowait(word)
            assert story(await take(reader, 1)) == [word]
        words.put_nowait(None)
        async with asyncio.timeout(PATIENCE):
            assert await anext(reader, None) is None
        assert not node_of(client).listener.receiving


async def test_a_stream_is_deleted_with_its_job_and_its_reader_is_told(node, producer, db):
    handle, words = await talker(node)
    words.put_nowait("a")
    reader = producer.job(handle.id).stream(TOKENS)
    await take(reader, 1)
    await db.execute("DELETE FROM bikesched_jobs")
    words.put_nowait("b")
    for call in (take(reader, 1), handle.latest(TOKENS), node.admin.streams(handle.id)):
        with pytest.raises(JobNotFound):
            await call
    await until(lambda: node_of(node).idle)
    assert await db.fetchval(ROWS) == 0


async def test_a_reader_is_told_when_its_node_stops(node, producer):
    handle = await node.schedule("unhandled")
    reading = asyncio.create_task(read(producer.job(handle.id)))
    await until(lambda: node_of(producer).feeds.readers)
    await producer.stop()
    with pytest.raises(UsageError, match="stopped while this read a stream"):
        await reading


async def test_a_locked_stream_delays_only_its_own_job(node, db):
    handle, words = await talker(node)
    words.put_nowait("a")
    await until(lambda: handle.latest(TOKENS))

    @node.handler("other")
    async def other(job):
        current_step().emit(TOKENS, "free")

    async with db.transaction():
        await db.execute("SELECT FROM bikesched_streams FOR UPDATE")
        words.put_nowait("b")
        words.put_nowait(None)
        assert story(await read(await node.schedule(other))) == ["free"]
        await reaches(handle, "running")
    assert story(await read(handle)) == ["a", "b"]


async def test_a_write_whose_answer_is_lost_is_stored_once(make_node, proxy):
    async with make_node(proxy.dsn) as node:
        handle, words = await talker(node)
        words.put_nowait("a")
        await until(lambda: handle.latest(TOKENS))
        proxy.drop_next_answer(containing=b"resent")
        words.put_nowait("resent")
        words.put_nowait(None)
        assert story(await read(handle)) == ["a", "resent"]
