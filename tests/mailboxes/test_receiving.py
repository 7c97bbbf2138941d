"""Taking messages: in order, once, and only if the handler gets them."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from typing import Literal

import pytest
from pydantic import BaseModel

from bikesched import Bikesched, JobFailed, Mailbox, Stream, TypedEvent, WaitTimeout, current_step
from bikesched.testing import Harness
from tests.mailboxes.support import INBOX, drain, reader, unread
from tests.support.nodes import ONCE, QUICK, reaches

STOP = TypedEvent("stop")


class Ask(BaseModel):
    kind: Literal["ask"] = "ask"
    text: str


class Leave(BaseModel):
    kind: Literal["leave"] = "leave"


async def test_messages_are_taken_in_order_whether_sent_before_or_after(node):
    await asyncio.gather(*(node.send(INBOX, "k", n) for n in range(150)))
    await node.send(INBOX, "other", -1)
    handle = await node.schedule(reader(node), 152)
    info = await reaches(handle, "waiting")
    assert info.steps[-1].mailboxes == (("inbox", "k"),)
    await node.send(INBOX, "k", 150)
    await node.send("inbox", "k", 151)
    assert await handle.result(20) == list(range(152))


async def test_jobs_that_share_a_mailbox_take_each_message_once(node):
    read = reader(node)
    handles = await node.schedule_many(read, [5] * 6)
    await asyncio.gather(*(node.send(INBOX, "k", n) for n in range(30)))
    results = [await handle.result(20) for handle in handles]
    assert sorted(n for result in results for n in result) == list(range(30))
    assert all(result == sorted(result) for result in results)


async def test_a_union_arrives_as_its_member_and_a_job_can_send(node):
    chat = Mailbox("chat", Ask | Leave)

    @node.handler("talk")
    async def talk(job) -> list[str]:
        await job.send("ask", chat, 7, Ask(text="hi"))
        await job.send("leave", chat, 7, Leave())
        await job.sleep("replay", 0.01)
        taken = [await job.receive(f"take-{n}", chat, "7") for n in range(2)]
        with pytest.raises(WaitTimeout):
            await job.receive("no-more", chat, 7, timeout=0)
        return [type(message).__name__ for message in taken]

    assert await (await node.schedule(talk)).result(20) == ["Ask", "Leave"]


async def test_a_timeout_leaves_a_later_message_alone(app, harness):
    @app.handler("wait")
    async def wait(job) -> str:
        with suppress(WaitTimeout):
            return str(await job.receive("first", INBOX, "k", timeout=60))
        return "timed out"

    handle = await app.schedule(wait)
    await harness.settle()
    await app.queue("default").pause()
    await harness.advance(61)
    await app.send(INBOX, "k", 1)
    await app.queue("default").resume()
    assert await handle.result(20) == "timed out"
    assert await unread(app) == [1]


async def test_wait_for_any_takes_only_the_oldest(node):
    other = Mailbox("other", str)

    @node.handler("choose")
    async def choose(job) -> list[str]:
        sources = {"stop": (STOP, "k"), "number": (INBOX, "k"), "text": (other, "k")}
        return [(await job.wait_for_any(f"any-{n}", sources))[0] for n in range(5)]

    await node.send(other, "k", "a")
    await node.publish(STOP, "k")
    await node.send(INBOX, "k", 1)
    handle = await node.schedule(choose)
    await reaches(handle, "waiting")
    await node.publish(STOP, "k")
    await node.send(INBOX, "k", 2)
    assert await handle.result(20) == ["text", "stop", "number", "stop", "number"]


@pytest.mark.parametrize("source", [INBOX, TypedEvent("inbox", int)], ids=["message", "event"])
async def test_a_running_step_is_interrupted_at_once_and_not_run_again(node, source, monkeypatch):
    monkeypatch.setattr("bikesched._run.branches.FIRST_CHECK", 3600)
    monkeypatch.setattr("bikesched._run.branches.LAST_CHECK", 3600)
    attempts = []

    async def think():
        attempts.append(current_step().attempt)
        await asyncio.Event().wait()

    @node.handler("think", retry=QUICK)
    async def thinks(job) -> int:
        step = asyncio.create_task(job.step("think", think))
        _, number = await job.wait_for_any("stop", {"stop": (source, "k")})
        step.cancel()
        await asyncio.wait([step])
        if job.attempt == 1:
            raise RuntimeError("again")
        await job.sleep("replay", 0.01)
        return number

    handle = await node.schedule(thinks)
    async for info in handle.watch():
        if info.steps and attempts:
            break
    await (node.send if source is INBOX else node.publish)(source, "k", 7)
    assert await handle.result(20) == 7
    assert attempts == [1]
    assert [step.name for step in (await handle.info()).steps if step.interrupted] == ["think"]


@pytest.mark.parametrize("case", ["first attempt", "second attempt", "with abort"])
async def test_a_step_that_is_cancelled_as_its_handler_returns_keeps_its_items(node, case):
    words, aborted = Stream("words", int), []

    async def talk():
        step = current_step()
        step.emit(words, step.attempt)
        if case == "second attempt" and step.attempt == 1:
            raise ConnectionError
        await node.send(INBOX, "k", 0)
        await asyncio.Event().wait()

    @node.handler("talk", retry=QUICK)
    async def talks(job):
        step = asyncio.create_task(job.step("talk", talk, abort=aborted.append if case == "with abort" else None))
        await job.receive("stop", INBOX, "k")
        step.cancel()

    handle = await node.schedule(talks)
    await handle.result(20)
    assert [item.value async for item in handle.stream(words)] == [1 + (case == "second attempt")]
    assert [step.name for step in (await handle.info()).steps if step.interrupted] == ["talk"]
    assert len(aborted) == (case == "with abort")


@pytest.mark.parametrize("then", ["receives", "returns", "sleeps"])
async def test_a_cancelled_receive_gives_its_message_back_to_the_front(node, then):
    @node.handler("change-mind")
    async def change_mind(job) -> list[int]:
        taken = []
        for turns in range(1, 40, 3):  # cancel it before, during and after its write
            task = asyncio.create_task(job.receive(f"maybe-{turns}", INBOX, "k"))
            await job.now(f"a-commit-{turns}") if turns % 2 else await asyncio.sleep(0)
            if not task.cancel():
                taken.append(task.result())
            if then == "receives":
                taken.append(await job.receive(f"next-{turns}", INBOX, "k"))
        if then == "sleeps":
            await job.sleep("replay", 0.01)
        return taken

    await asyncio.gather(*(node.send(INBOX, "k", n) for n in range(30)))
    taken = await (await node.schedule(change_mind)).result(20)
    assert taken + await unread(node) == list(range(30))


async def test_a_job_that_is_cancelled_before_it_runs_again_has_taken_nothing(app, harness):
    handle = await app.schedule(reader(app, queue="slow"), 1)
    await harness.settle()
    await app.queue("slow").pause()
    await app.send(INBOX, "k", 1)
    await harness.settle()
    await handle.cancel()
    assert await unread(app) == [1]


async def test_a_receive_that_lost_a_race_takes_nothing_later(app, harness):
    @app.handler("race")
    async def race(job) -> list[int]:
        tasks = [asyncio.create_task(job.receive("loser", INBOX, "k")), asyncio.create_task(job.sleep("winner", 60))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        tasks[0].cancel()
        await job.sleep("later", 60)
        return await drain(job)

    handle = await app.schedule(race)
    await harness.advance(90)
    await app.send(INBOX, "k", 1)
    await harness.advance(60)
    assert await handle.result(20) == [1]


async def test_a_stored_message_that_does_not_fit_is_named_and_passed_by_a_retry(node):
    await node.send("inbox", "k", "seven")
    await node.send(INBOX, "k", 8)
    await node.send(INBOX, "other", 9)
    handle = await node.schedule(reader(node, retry=ONCE), 1)
    with pytest.raises(JobFailed, match="the message of mailbox 'inbox' and key 'k' in step 'message-0'"):
        await handle.result(20)
    assert await unread(node, "other") == [9]
    assert await handle.retry()
    assert await handle.result(20) == [8]


async def test_a_retry_from_a_receive_keeps_its_message(node):
    for n in range(3):
        await node.send(INBOX, "k", n)
    handle = await node.schedule(reader(node), 2)
    await handle.result(20)
    await handle.retry(from_step="message-0")
    assert await handle.result(20) == [0, 1]
    assert await unread(node) == [2]


async def test_replay_checking_takes_each_message_once(dsn):
    app = Bikesched()

    @app.handler("sum")
    async def add_up(job) -> list[int]:
        taken = [*job.payload, await job.receive("first", INBOX, "k", timeout=timedelta(days=1))]
        await job.send("echo", INBOX, "echo", taken[-1])
        return taken if job.restarts == 2 else await job.restart(taken)

    async with Harness(app, dsn=dsn, replay=True):
        handles = [await app.send(INBOX, "k", n, start=add_up.with_options([])) for n in range(3)]
        assert await handles[0].result(20) == [0, 1, 2]
        assert await unread(app, "echo") == [0, 1, 2]
