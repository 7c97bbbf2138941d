"""Streams through restarts and interruptions, as in a conversation."""

import asyncio
from contextlib import suppress

import pytest

from bikesched import CursorExpired, Mailbox, Stream, current_step
from tests.steps.helpers import PATIENCE, start
from tests.streams.reading import STATUS, TOKENS, read, say, shown, story, take
from tests.support.nodes import reaches
from tests.support.waiting import until

STOP = Mailbox("stop", str)


async def test_a_restart_keeps_cursors_and_deletes_only_old_items(make_node, db):
    node = make_node()

    @node.handler("chat")
    async def handler(job):
        if job.restarts == 0:
            await job.emit("status", STATUS, 7)
        await job.step("talk", say, f"round {job.restarts}")
        if job.restarts == 1:
            await job.wait_for_event("later", "later", "key")
        if job.restarts < 2:
            await job.restart(None)

    await node.start()
    handle = await node.schedule(handler)
    old, young = await take(handle.stream(TOKENS), 2)
    await reaches(handle, "waiting")
    await db.execute("UPDATE bikesched_stream_items SET at = at - interval '8 days' WHERE position = 1")
    await node.publish("later", "key")
    assert story(await read(handle, after=young.cursor)) == ["round 2"]
    assert story(await read(handle)) == story(await read(handle, after=old.cursor)) == ["round 1", "round 2"]
    assert await handle.latest(STATUS) == 7
    assert [stream.count for stream in await node.admin.streams(handle.id)] == [1, 2]

    await handle.retry(from_step="talk")
    assert story(await read(handle)) == ["round 1", "round 2"]


async def test_a_restart_deletes_emptied_streams_and_their_cursors_stay_valid(node, db):
    async def handler(job):
        if job.restarts == 2:
            await job.wait_for_event("later", "later", "again")
            await job.step("talk", say, "again")
            return
        for turn in range(15):
            await job.emit(f"turn-{turn}", Stream(f"turn-{job.restarts}-{turn}"), turn)
        await job.step("talk", say, "one", "two")
        await job.wait_for_event("later", "later", job.restarts)
        await job.restart(None)

    handle = await start(node, handler)
    reader = handle.stream(TOKENS)
    for restarts in range(2):
        entries = await take(reader, 2)
        assert story(entries) == ["one", "two"]
        await reaches(handle, "waiting")
        await db.execute("UPDATE bikesched_stream_items SET at = at - interval '8 days'")
        await node.publish("later", restarts)

    async def emptied():
        return not await node.admin.streams(handle.id)

    await until(emptied)
    assert await db.fetchval("SELECT count(*) FROM bikesched_streams") == 21  # of 31
    reconnected = asyncio.ensure_future(read(handle, after=entries[-1].cursor))
    assert await handle.latest(TOKENS) is None
    await node.publish("later", "again")
    assert (
        story(await reconnected) == story([entry async for entry in reader]) == story(await read(handle)) == ["again"]
    )


@pytest.mark.parametrize("other_streams", [0, 30], ids=["its stream is remembered", "is forgotten"])
@pytest.mark.parametrize("emits_again", [False, True])
async def test_a_reader_whose_retraction_was_deleted_is_told_to_start_again(node, db, other_streams, emits_again):
    seen = asyncio.Event()

    async def answer():
        await say(f"try {current_step().attempt}")
        if current_step().attempt == 1:
            await seen.wait()
            raise ConnectionError
        for n in range(other_streams):
            for _ in range(5):
                current_step().emit(Stream(f"other-{n}"), n)

    async def handler(job):
        if not job.restarts:
            await job.step("answer", answer)
            await job.wait_for_event("later", "later", "key")
            await job.restart(None)
        if emits_again:
            await job.step("answer", say, "new")

    handle = await start(node, handler)
    [void] = await take(slow := handle.stream(TOKENS), 1)
    seen.set()
    await until(lambda: db.fetchval("SELECT count(*) FROM bikesched_steps WHERE name = 'later'"))
    await db.execute("UPDATE bikesched_stream_items SET at = at - interval '8 days'")
    await node.publish("later", "key")
    await handle.result(PATIENCE)
    for reader in (
        slow,
        handle.stream(TOKENS, after=void.cursor),
        node.admin.follow(handle.id, TOKENS, after=void.cursor),
    ):
        with pytest.raises(CursorExpired, match="too old"):
            await take(reader, 1)
    assert story(await read(handle)) == ["new"] * emits_again


async def test_a_restart_that_deletes_nothing_keeps_a_cursor_among_retracted_items(node):
    seen = asyncio.Event()

    async def answer():
        await say(f"try {current_step().attempt}", "more")
        if current_step().attempt == 1:
            await seen.wait()
            raise ConnectionError

    async def handler(job):
        if not job.restarts:
            await job.step("answer", answer)
            await job.restart(None)

    handle = await start(node, handler)
    void, _ = await take(handle.stream(TOKENS), 2)
    seen.set()
    await handle.result(PATIENCE)
    assert story(await read(handle, after=void.cursor)) == ["retract answer", "try 2", "more"]


async def test_a_reader_is_told_if_its_items_are_deleted_in_the_middle_of_a_read(node, db):
    async def handler(job):
        await job.step("talk", say, "one", "two")

    handle = await start(node, handler)
    first, _ = await read(handle)
    async with db.transaction():
        await db.execute("LOCK bikesched_stream_items; DELETE FROM bikesched_stream_items")
        await db.execute("UPDATE bikesched_streams SET expired = last")
        reading = asyncio.create_task(read(handle, after=first.cursor))
        await until(
            lambda: db.fetchval("SELECT true FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))")
        )
    with pytest.raises(CursorExpired):
        await reading


async def test_what_a_handler_emits_before_it_restarts_stays(node):
    async def handler(job):
        await say(f"round {job.restarts}")
        if job.restarts < 2:
            await job.restart(None)

    handle = await start(node, handler)
    assert story(await read(handle)) == story(await read(handle)) == ["round 0", "round 1", "round 2"]


@pytest.mark.parametrize("attempt", [1, 2])
@pytest.mark.parametrize("then", ["replay", "restart"])
async def test_a_step_that_a_message_interrupts_keeps_its_items_once(node, attempt, then):
    async def answer():
        await say(f"try {current_step().attempt}")
        if current_step().attempt < attempt:
            raise ConnectionError
        await asyncio.Event().wait()

    async def handler(job):
        if job.restarts:
            return
        answering = asyncio.ensure_future(job.step("answer", answer))
        await job.receive("stop", STOP, "key")
        answering.cancel()
        if then == "restart":
            await job.restart(None)
        with suppress(asyncio.CancelledError):
            await answering
        await job.sleep("replay", 0.01)
        await job.sleep("again", 0.01)

    handle = await start(node, handler)
    reader, entries = handle.stream(TOKENS), []
    while shown(entries) != [f"try {attempt}"]:
        entries += await take(reader, 1)
    await node.send(STOP, "key", "stop")
    await handle.result(PATIENCE)
    assert shown(entries + [entry async for entry in reader]) == story(await read(handle)) == [f"try {attempt}"]


async def test_an_interrupted_step_that_runs_again_replaces_its_items(node):
    async def answer(attempt):
        await say(f"run {attempt}")
        if attempt == 1:
            await asyncio.Event().wait()

    async def handler(job):
        answering = asyncio.ensure_future(job.step("answer", answer, job.attempt))
        if job.attempt == 1:
            await until(lambda: node.job(job.id).latest(TOKENS))
            answering.cancel()
            await asyncio.wait([answering])
            raise ConnectionError
        await answering

    handle = await start(node, handler)
    assert shown(await read(handle)) == story(await read(handle)) == ["run 2"]
