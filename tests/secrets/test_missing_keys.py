"""A node that lacks a key leaves the job, at no cost to it, to a node that has the key."""

import asyncio

import pytest

from bikesched import Encrypted, Job, Mailbox, RunEnded, StepFailed
from tests.secrets.everything import decline
from tests.secrets.support import CANARY, NEW, NEW_ID, OLD
from tests.support.nodes import ONCE, reaches
from tests.support.waiting import until

INBOX = Mailbox("inbox", str)


async def give() -> str:
    return CANARY


def declare(node):
    """Returns the outcomes of the node's runs."""
    outcomes = []
    node.observe(lambda record: isinstance(record, RunEnded) and outcomes.append(record.outcome))

    @node.handler("job", retry=ONCE)
    async def handler(job: Job[str]) -> str:
        match job.payload:
            case "event":
                return await job.wait_for_event("wait", "paid", "key")
            case "message":
                return await job.receive("wait", INBOX, "key")
            case "child":
                return await job.call("call", "child")
            case "step":
                value = await job.step("give", give)
            case "error":
                try:
                    await job.step("decline", decline)
                except StepFailed as error:
                    value = error.error.message.split()[1]
            case _:
                return job.payload
        await job.wait_for_event("wait", "go", "key")
        return value

    return outcomes


@pytest.mark.parametrize(
    ("source", "keys"),
    [(source, OLD) for source in (CANARY, "event", "message", "child", "step", "error")]
    + [(CANARY, None), ("message", None)],
    ids=lambda value: "old key" if value == OLD else value,
)
async def test_the_job_waits_for_a_node_with_the_key(make_node, producer, caplog, source, keys):
    lacking, having = make_node(serializer=keys and Encrypted(keys)), make_node(serializer=Encrypted([NEW, OLD]))
    sender = make_node(serializer=Encrypted([NEW, OLD]))
    outcomes, _ = declare(lacking), declare(having)

    @sender.handler("child")
    async def child(job: Job[None]) -> str:
        return CANARY

    await sender.start()
    job_id = (await (sender if source == CANARY else producer).schedule("job", source)).id
    handle = sender.job(job_id)
    if source in ("step", "error"):
        async with having:
            await reaches(handle, "waiting")
    await producer.publish("go", "key")
    await sender.publish("paid", "key", CANARY)
    await sender.send(INBOX, "key", CANARY)
    await lacking.start()
    await until(lambda: outcomes.count("released") >= 2)
    assert f"lacks the key {NEW_ID}" in caplog.text
    assert f"lacks the key {NEW_ID}" in (health := await lacking.health()).reasons[0]
    assert health.ok
    assert await (await lacking.schedule("job", "readable")).result(30) == "readable"
    await having.start()
    assert await handle.result(30) == CANARY
    assert ((await handle.info()).attempt, set(outcomes) - {"suspended"}) == (1, {"released", "succeeded"})


async def test_it_does_not_spin(make_node):
    lacking, sender = make_node(), make_node(serializer=Encrypted(NEW), work=False)
    outcomes = declare(lacking)
    await asyncio.gather(lacking.start(), sender.start())
    began = asyncio.get_running_loop().time()
    await sender.schedule_many("job", [CANARY] * 20)
    await until(lambda: len(outcomes) > 3 * 20)
    assert asyncio.get_running_loop().time() - began > 0.75


async def test_a_text_that_resembles_a_ciphertext_holds_up_no_job(node):
    ciphertext = Encrypted(NEW).dump(CANARY, str)

    @node.handler("child", retry=ONCE)
    async def child(job: Job[bool]) -> str:
        if job.payload:
            raise ValueError(f"\n$concealed:{ciphertext}")
        return ciphertext

    @node.handler("parent")
    async def parent(job: Job[str]) -> list[str]:
        return [str(each) for each in await job.map("map", child, [False, True], return_exceptions=True)]

    assert all(ciphertext in text for text in await (await node.schedule("parent", ciphertext)).result(30))


async def test_children_are_undone_by_a_node_with_the_key_to_their_results(make_node):
    lacking, having, children = (make_node(serializer=Encrypted(keys)) for keys in (OLD, [OLD, NEW], [NEW, OLD]))
    undone = []

    async def undo(result):
        undone.append(result)

    async def parent(job: Job[None]) -> None:
        await job.spawn("spawn", "child", compensate=undo)
        await job.wait_for_event("wait", "never", "key")

    @children.handler("child")
    async def child(job: Job[None]) -> str:
        return CANARY

    for node in (lacking, having):
        node.handler("parent")(parent)
    await asyncio.gather(lacking.start(), children.start())
    handle = await lacking.schedule("parent")

    async def child_has_ended():
        return (await lacking.admin.counts(name="child"))["succeeded"]

    async def says_so():
        return (await lacking.health()).reasons

    await until(child_has_ended)
    await handle.cancel()
    await until(says_so)
    await having.start()
    await reaches(handle, "cancelled")
    assert undone == [CANARY]
