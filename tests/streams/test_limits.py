"""Items that are refused. Those before them are never dropped."""

import threading

import pytest

from bikesched import InvalidArgument, SerializationError, Stream, StreamFull, UsageError, WrongType, current_step
from bikesched._run import output
from tests.steps.helpers import PATIENCE, error_of, start
from tests.streams.reading import STATUS, TOKENS, read, say, story
from tests.support.nodes import ONCE


def test_a_stream_checks_its_declaration():
    for arguments, options in [(("",), {}), ((5,), {}), (("a", str), {"keep": 0}), (("a", str), {"keep": True})]:
        with pytest.raises(InvalidArgument):
            Stream(*arguments, **options)


async def test_a_bad_item_is_refused_at_the_call(make_node):
    async def talk():
        await say("before")
        for stream, value, error, message in [
            (TOKENS, 5, SerializationError, "the item for stream 'tokens'"),
            (TOKENS, "x" * 2000, SerializationError, "max_payload"),
            (None, "x", WrongType, "stream must be a Stream"),
            (Stream("tokens", str, keep=1), "x", UsageError, "different keep="),
        ]:
            with pytest.raises(error, match=message):
                current_step().emit(stream, value)
        await say("after")

    async def handler(job):
        await job.step("talk", talk)
        await job.emit("wrong", TOKENS, 5)

    async with make_node(max_payload=1000) as node:
        handle = await start(node, handler)
        assert "step 'wrong': the item for stream 'tokens'" in (await error_of(handle)).message
        assert (await handle.info()).attempt == 1
        assert story(await read(handle)) == ["before", "after"]


async def test_an_attempt_may_add_only_so_many_items_unless_the_stream_keeps_the_last(node, monkeypatch):
    monkeypatch.setattr(output, "MAX_ITEMS", 3)

    async def talk():
        for n in range(10):
            current_step().emit(STATUS, n)
        with pytest.raises(StreamFull, match="at most 3 items"):
            await say(*"abcd")

    async def handler(job):
        await job.step("first", talk)
        await job.step("second", say, *"efgh")

    handle = await start(node, handler)
    assert "StreamFull" in (await error_of(handle)).message
    assert [step.attempts for step in (await handle.info()).steps] == [1, 1]
    assert story(await read(handle)) == ["a", "b", "c"]


async def test_a_full_buffer_refuses_on_the_loop_and_holds_a_thread_back(node, monkeypatch):
    monkeypatch.setattr(output, "MAX_BUFFER", 1000)
    monkeypatch.setattr(output, "ROOM_TIMEOUT", PATIENCE)
    accepted = []

    async def on_the_loop():
        with pytest.raises(StreamFull, match="waiting to be stored"):
            for n in range(1000):
                await say(str(n))
                accepted.append(str(n))

    def in_a_thread():
        for n in range(200):
            current_step().emit(TOKENS, f"thread {n}")
            accepted.append(f"thread {n}")

    async def handler(job):
        await job.step("loop", on_the_loop)
        await job.step("thread", in_a_thread)

    handle = await start(node, handler, retry=ONCE)
    await handle.result(PATIENCE)
    assert story(await read(handle)) == accepted


async def test_many_threads_emit_at_once(node):
    def talk():
        step = current_step()
        threads = [
            threading.Thread(target=lambda name=name: [step.emit(TOKENS, f"{name} {n}") for n in range(500)])
            for name in "abcd"
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    async def handler(job):
        await job.step("talk", talk)

    words = story(await read(await start(node, handler)))
    for name in "abcd":
        assert [word for word in words if word[0] == name] == [f"{name} {n}" for n in range(500)]


@pytest.mark.parametrize("in_a_step", [True, False])
async def test_a_job_does_not_succeed_without_items_that_the_database_refused(node, db, in_a_step):
    await db.execute("ALTER TABLE bikesched_stream_items ADD CHECK (items NOT LIKE '%refused%')")

    async def handler(job):
        await (job.step("talk", say, "refused") if in_a_step else say("refused"))

    assert (await error_of(await start(node, handler, retry=ONCE))).type == "DatabaseError"
