"""`job.restart()`: what it drops, what it keeps, and when it refuses."""

import asyncio

import pytest

from bikesched import (
    Bikesched,
    JobFailed,
    PermanentError,
    Retry,
    StepFailed,
    Stream,
    UsageError,
    WaitTimeout,
    current_step,
)
from tests.mailboxes.support import INBOX
from tests.support.nodes import ONCE, QUICK, node_of, reaches
from tests.support.waiting import until


def key() -> str:
    return current_step().key


async def test_a_restart_has_a_new_payload_no_steps_fresh_attempts_and_new_keys(node):
    keys, undone = [], []

    @node.handler("again", retry=Retry(attempts=2, delay=0))
    async def again(job):
        keys.append(await job.step(f"key-{job.restarts == 2}", key, compensate=undone.append))
        if job.attempt == 1:
            raise RuntimeError("once in each life")
        if job.restarts < 2:
            await job.restart(job.payload + 1)
        raise PermanentError(f"payload {job.payload}")

    handle = await node.schedule(again, 10, reference="kept")
    created_at = (await handle.info()).created_at
    with pytest.raises(JobFailed, match="payload 12"):
        await handle.result(20)
    info = await handle.info()
    assert (info.restarts, info.reference, info.created_at) == (2, "kept", created_at)
    assert "key-False" not in [step.name for step in info.steps]
    assert len(set(keys)) == 3
    assert undone == keys[-1:]
    [planned] = (await handle.preview_retry()).steps
    await handle.retry()
    await until(lambda: len(set(keys)) == 4)
    assert keys[-1] == planned.key


async def test_untaken_events_and_messages_stay_and_no_taken_one_comes_back(node):
    @node.handler("both")
    async def both(job) -> list[int]:
        try:
            event = await job.wait_for_event("event", "tick", "k", timeout=0)
        except WaitTimeout:
            return job.payload
        unwanted = asyncio.create_task(job.receive("unwanted", INBOX, "empty"))
        message = await job.receive("message", INBOX, "k")
        assert not unwanted.done()
        return await job.restart([*job.payload, event, message])

    for n in range(3):
        await node.publish("tick", "k", n)
        await node.send(INBOX, "k", 10 + n)
    assert await (await node.schedule(both, [])).result(20) == [0, 10, 1, 11, 2, 12]


async def test_a_stream_keeps_the_items_of_each_life(node):
    words = Stream("words", int)

    @node.handler("count")
    async def count(job):
        await job.step("emit", lambda: current_step().emit(words, job.restarts))
        if job.restarts < 2:
            await job.restart()

    handle = await node.schedule(count)
    assert [item.value async for item in handle.stream(words)] == [0, 1, 2]


async def test_a_job_keeps_its_turn_in_its_group(node):
    order = []

    @node.handler("turns", group_concurrency=1)
    async def turns(job):
        order.append(job.payload)
        if job.restarts < 2:
            await job.restart(job.payload)

    for handle in await node.schedule_many(turns, ["a", "b"], group="g"):
        await handle.result(20)
    assert order == list("aaabbb")


async def test_each_life_has_its_own_children_and_old_ones_expire(make_node):
    node = make_node(retention=0)

    @node.handler("double")
    async def double(job) -> int:
        return job.payload * 2

    @node.handler("parent")
    async def parent(job):
        value = await job.call("child", double, job.payload)
        await (job.restart(value) if value < 8 else job.receive(f"got-{value}", INBOX, "k"))

    await node.start()
    handle = await node.schedule(parent, 1)
    async for info in handle.watch():
        if info.steps and info.steps[-1].name == "got-8":
            break
    await node_of(node).delete_expired()
    assert len((await node.admin.jobs(parent=handle.id)).items) == 1


async def test_it_refuses_with_a_live_child_and_a_replay_sees_the_same(app, harness):
    @app.handler("child")
    async def child(job):
        await job.sleep("nap", 60)

    @app.handler("parent")
    async def parent(job) -> str:
        if job.restarts:
            return job.payload
        await job.spawn("detached", child, detach=True, delay=3600)
        attached = await job.spawn("attached", child)
        with pytest.raises(UsageError) as refusal:
            await job.restart("")
        await attached.result()
        return await job.restart(str(refusal.value))

    handle = await app.schedule(parent)
    await harness.advance(60)
    assert "step 'attached' has a child" in await handle.result(20)


async def test_a_live_job_no_longer_needs_the_children_from_before_its_restart(app, harness):
    @app.handler("child")
    async def child(job):
        pass

    @app.handler("parent")
    async def parent(job):
        await job.call("child", child, reference=job.restarts)
        await (job.receive("wait", INBOX, "k") if job.restarts else job.restart())

    await app.schedule(parent)
    await harness.settle()
    assert await app.admin.delete(name="child") == 1
    assert [job.reference for job in await app.admin.jobs(name="child")] == ["1"]


async def test_it_refuses_with_a_running_step_and_in_a_failure_handler(node):
    errors = []

    @node.handler("busy", retry=QUICK)
    async def busy(job):
        step = asyncio.create_task(job.step("long", asyncio.Event().wait))
        await job.now("meanwhile")
        assert not step.done()
        await job.restart()

    @node.on_failure(busy)
    async def failed(job, error):
        try:
            await job.restart()
        except UsageError as refusal:
            errors.append(str(refusal))

    handle = await node.schedule(busy)
    with pytest.raises(JobFailed, match="a step is running"):
        await handle.result(20)
    assert (await handle.info()).attempt == 1
    assert "failure handler" in errors[0]


async def test_a_call_whose_outcome_is_unknown_is_aborted_before_the_restart(node):
    aborted = []

    async def refused():
        raise RuntimeError("no answer")

    @node.handler("pay", retry=ONCE)
    async def pay(job) -> int:
        if job.restarts:
            return len(aborted)
        with pytest.raises(StepFailed):
            await job.step("charge", refused, abort=aborted.append)
        return await job.restart()

    assert await (await node.schedule(pay)).result(20) == 1


async def test_a_cancel_that_overtakes_a_restart_still_undoes_the_steps(node, producer, monkeypatch):
    undone, cancelled = [], asyncio.Event()

    @node.handler("saga")
    async def saga(job):
        await job.step("book", key, compensate=undone.append)
        await cancelled.wait()
        await job.restart()

    monkeypatch.setattr(node_of(node).worker.dispatcher, "cancel", lambda *_: cancelled.set())
    handle = await node.schedule(saga)
    async for info in handle.watch():
        if info.steps and info.steps[0].state == "succeeded":
            break
    await handle.cancel()
    assert (await reaches(handle, "cancelled")).restarts == 0
    assert len(undone) == 1


async def test_a_handler_that_now_restarts_sooner_is_held(app, harness):
    def declare(app, turns):
        @app.handler("chat")
        async def chat(job):
            for turn in range(turns):
                await job.receive(f"turn-{turn}", INBOX, "k")
            await job.restart()

        return chat

    chat = declare(app, 5)
    for n in range(3):
        handle = await app.send(INBOX, "k", n, start=chat)
    await harness.settle()
    declare(changed := Bikesched(), 2)
    await harness.deploy(changed)
    await changed.send(INBOX, "k", 3)
    [held] = await harness.held()
    assert "restart" in held.divergence
    await harness.deploy(app)
    assert [step.state for step in (await handle.info()).steps] == [*["succeeded"] * 4, "waiting"]
