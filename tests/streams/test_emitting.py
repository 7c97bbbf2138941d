"""Where items can be emitted from, and which of them count."""

import asyncio
import threading
from contextlib import suppress

import pytest

from bikesched import PermanentError, Stream, UsageError, current_job, current_step
from tests.steps.helpers import PATIENCE, error_of, refuse, result_of, start
from tests.streams.reading import STATUS, TOKENS, read, say, shown, story, take
from tests.support.nodes import ONCE, reaches
from tests.support.waiting import until


async def test_items_arrive_in_order_from_coroutines_threads_and_between_steps(node, producer):
    def in_a_thread():
        helper = threading.Thread(target=current_step().emit, args=(TOKENS, "c"))
        helper.start()
        helper.join()

    async def handler(job):
        await job.step("first", say, "a", "b")
        await job.emit("between", TOKENS, "-")
        await job.sleep("replay", 0.01)
        await job.step("second", in_a_thread)

    items = await read(producer.job((await start(node, handler)).id))
    assert [(item.step, item.value) for item in items] == [
        ("first", "a"), ("first", "b"), ("between", "-"), ("second", "c"),
    ]  # fmt: skip
    assert [item.cursor for item in items] == sorted({item.cursor for item in items})


async def test_items_are_stored_no_later_than_the_record_of_their_step(node, producer):
    async def handler(job):
        await job.step("many", say, *map(str, range(5000)))
        return await producer.job(job.id).latest(TOKENS)

    assert await result_of(node, handler) == "4999"


async def test_only_a_reader_who_saw_a_failed_attempt_is_told_to_retract_it(node, producer):
    seen = asyncio.Event()

    async def flaky():
        await say(f"try {current_step().attempt}")
        if current_step().attempt == 1:
            await seen.wait()
            raise ConnectionError

    async def handler(job):
        await job.step("before", say, "kept")
        await job.step("flaky", flaky)

    handle = producer.job((await start(node, handler)).id)
    reader = handle.stream(TOKENS)
    early = await take(reader, 2)
    seen.set()
    rest = [entry async for entry in reader]
    assert story(early + rest) == ["kept", "try 1", "retract flaky", "try 2"]
    assert rest[0].after == early[0].cursor
    assert await read(handle, after=early[1].cursor) == rest
    assert (
        story(await read(handle, after=early[0].cursor)) == story(await read(handle, after=rest[0].cursor)) == ["try 2"]
    )
    assert story(await read(handle)) == ["kept", "try 2"]


async def test_a_retraction_spares_the_steps_beside_it(node):
    turns = [asyncio.Event() for _ in range(2)]

    async def doomed():
        await say("x1")
        await turns[0].wait()
        await say("x2")
        await turns[1].wait()
        raise PermanentError

    async def beside():
        await say("y1")
        turns[0].set()
        await turns[1].wait()
        await say("y2")

    async def handler(job):
        await asyncio.gather(job.step("x", doomed), job.step("y", beside), return_exceptions=True)

    handle = await start(node, handler)
    reader = handle.stream(TOKENS)
    early = await take(reader, 3)
    turns[1].set()
    assert shown(early + [entry async for entry in reader]) == shown(await read(handle)) == ["y1", "y2"]


async def test_an_attempt_that_a_stopping_node_cuts_short_is_retracted_though_the_next_emits_nothing(make_node):
    async def hang():
        await say("lost")
        await asyncio.Event().wait()

    first, second = make_node(shutdown_timeout=0), make_node()

    @first.handler("job")
    async def cut_short(job):
        await job.step("talk", hang)

    @second.handler("job")
    async def silent(job):
        await job.step("talk", say)

    await first.start()
    job_id = (await first.schedule("job")).id
    [item] = await take(first.job(job_id).stream(TOKENS), 1)
    await first.stop()
    await second.start()
    await second.job(job_id).result(PATIENCE)
    assert await second.job(job_id).latest(TOKENS) is None
    assert story(await read(second.job(job_id), after=item.cursor)) == ["retract talk"]


async def test_a_cancel_retracts_the_attempt_and_its_compensations_emit(node):
    async def hang():
        await say("half")
        await asyncio.Event().wait()

    async def handler(job):
        await job.step("book", say, "booked", compensate=lambda _: current_step().emit(TOKENS, "unbooked"))
        await job.step("talk", hang)

    handle = await start(node, handler)
    reader = handle.stream(TOKENS)
    early = await take(reader, 2)
    await handle.cancel()
    assert story(early + [entry async for entry in reader]) == ["booked", "half", "retract talk", "unbooked"]
    assert shown(await read(handle)) == ["booked", "unbooked"]


async def test_the_compensations_of_children_emit(node):
    @node.handler("child")
    async def child(job) -> str:
        return job.payload

    async def handler(job):
        await job.map("children", child, ["a", "b"], compensate=say)
        await refuse()

    assert shown(await read(await start(node, handler))) == ["b", "a"]


async def test_a_fallback_replaces_the_items_of_its_function_and_of_the_thread_that_it_left(node):
    fell_back, refusals = threading.Event(), []

    def slow():
        current_step().emit(TOKENS, "slow")
        fell_back.wait(PATIENCE)
        try:
            current_step().emit(TOKENS, "late")
        except UsageError as error:
            refusals.append(str(error))

    async def instead(error):
        await say("instead")
        fell_back.set()
        await until(lambda: refusals)

    async def quietly(error):
        pass

    async def fails():
        await say("void")
        await refuse()

    async def handler(job):
        await job.step("quiet", fails, fallback=quietly)
        await job.step("talk", slow, timeout=0.5, retry=ONCE, fallback=instead)

    assert shown(await read(await start(node, handler))) == ["instead"]
    assert refusals == ["cannot emit to stream 'tokens': this attempt of step 'talk' is over"]


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
async def test_a_transaction_keeps_its_items_only_if_it_commits(node, isolation):
    async def write(connection):
        await connection.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}; SELECT 1")
        await say(f"try {current_step().attempt}")
        if current_step().attempt == 1:
            raise ConnectionError

    async def handler(job):
        await job.transaction("write", write)

    handle = await start(node, handler)
    assert shown(await read(handle)) == shown(await read(handle)) == ["try 2"]


async def test_each_check_of_a_poll_keeps_its_items(node):
    checks = []

    async def check():
        checks.append(await say(str(len(checks))))
        return len(checks) == 3

    async def handler(job):
        await job.poll("ready", check, every=0.01)

    assert story(await read(await start(node, handler))) == ["0", "1", "2"]


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_handler_with_no_steps_keeps_the_items_of_the_run_that_succeeds(node, blocking):
    def plain(job):
        current_step().emit(TOKENS, f"try {current_job().attempt}")
        if job.attempt == 1:
            raise ConnectionError

    async def handler(job):
        plain(job)

    handle = await start(node, plain if blocking else handler)
    assert shown(await read(handle)) == shown(await read(handle)) == ["try 2"]


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_failure_handler_emits(node, blocking):
    def plain(job, error):
        current_step().emit(TOKENS, current_job().name)

    async def with_steps(job, error):
        await job.step("apology", plain, job, error)

    async def handler(job):
        await refuse()

    node.on_failure("handler")(plain if blocking else with_steps)
    assert shown(await read(await start(node, handler))) == ["handler"]


async def test_a_handler_with_steps_is_pointed_to_job_emit(node):
    async def handler(job):
        with pytest.raises(UsageError, match="key works only inside"):
            current_step().key  # noqa: B018
        await job.step("first", say)
        await say("stray")

    assert "emit with job.emit" in (await error_of(await start(node, handler, retry=ONCE))).message


async def test_a_step_that_its_handler_cancels_keeps_its_items(node):
    stop = asyncio.Event()

    async def hang():
        await say("so far")
        await asyncio.Event().wait()

    async def handler(job):
        talking = asyncio.ensure_future(job.step("talk", hang))
        await job.step("stop", stop.wait)
        talking.cancel()
        with suppress(asyncio.CancelledError):
            await talking

    handle = await start(node, handler)
    await until(lambda: handle.latest(TOKENS))
    stop.set()
    await handle.result(PATIENCE)
    assert story(await read(handle)) == ["so far"]


async def test_a_retry_by_hand_retracts_what_it_runs_again(node):
    rounds = []

    async def numbered(word):
        await say(f"{word} {len(rounds)}")

    async def handler(job):
        await job.step("stays", numbered, "stays")
        await job.step("undone", numbered, "undone", compensate=lambda _: None)
        await job.emit("note", TOKENS, f"note {len(rounds)}")
        await job.step("last", numbered if rounds else refuse, "last")

    handle = await start(node, handler)
    entries = await read(handle)
    assert shown(entries) == ["stays 0", "undone 0", "note 0"]
    for options, expected in [
        ({}, ["stays 0", "undone 1", "note 1", "last 1"]),
        ({"from_step": "note"}, ["stays 0", "undone 1", "note 2", "last 2"]),
    ]:
        rounds.append(options)
        await handle.retry(**options)
        entries += await read(handle, after=entries[-1].cursor)
        assert shown(entries) == story(await read(handle)) == expected


async def test_keep_holds_the_last_items_and_retracts_none(node):
    last_three = Stream("last", int, keep=3)

    async def count():
        for n in range(10):
            current_step().emit(last_three, n)
            current_step().emit(STATUS, n)
            await asyncio.sleep(0.002 * (n % 2))
        await refuse()

    async def handler(job):
        await job.wait_for_event("go", "go", "key")
        await job.step("count", count)

    handle = await start(node, handler)
    await reaches(handle, "waiting")
    assert await handle.latest(STATUS) is None
    await node.publish("go", "key")
    await error_of(handle)
    assert story(await read(handle, last_three)) == [7, 8, 9]
    assert await handle.latest(STATUS) == 9


async def test_current_job_is_the_job_in_handlers_steps_and_threads(node):
    async def handler(job):
        return [current_job() is job, await job.step("thread", lambda: current_job() is job)]

    assert await result_of(node, handler) == [True, True]
    with pytest.raises(UsageError, match="inside a handler or a step"):
        current_job()


async def test_a_locked_stream_delays_only_its_own_job(node, db):
    emitted, proceed = asyncio.Queue(), asyncio.Event()

    async def handler(job):
        await job.emit("first", TOKENS, "a")
        emitted.put_nowait(job.id)
        await proceed.wait()
        await job.emit("second", TOKENS, "b")

    locked = await start(node, handler)
    others = await node.schedule_many("handler", [None] * 3)
    for _ in range(4):
        await emitted.get()
    async with db.transaction():
        await db.execute("SELECT FROM bikesched_streams WHERE job_id = $1 FOR UPDATE", locked.id)
        proceed.set()
        await asyncio.gather(*(other.result(10) for other in others))
    assert shown(await read(locked)) == ["a", "b"]
