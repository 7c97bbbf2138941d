"""What compares stored values works although each ciphertext is another."""

import asyncio
import os
from contextlib import suppress

import pytest

from bikesched import Encrypted, FixedRate, Job, JsonSerializer, SerializationError
from tests.secrets.support import CANARY, NEW, OLD
from tests.support.nodes import ONCE, reaches


class Salting(JsonSerializer):
    def dump(self, value, annotation):
        return os.urandom(4).hex() + super().dump(value, annotation)

    def load(self, text, annotation):
        return super().load(text[8:], annotation)


@pytest.fixture(params=[Encrypted(OLD), Salting()], ids=["encrypted", "own"])
async def node(make_node, request):
    await (node := make_node(serializer=request.param)).start()
    return node


async def test_setting_a_recurrence_again_changes_nothing(node):
    for payload, changes in [({"a": 1}, 1), ({"a": 1}, 1), ({"a": 1.0}, 2), ({"a": 1.0}, 2)]:
        await node.recurring("report").set("report", FixedRate(3600), payload)
        assert len((await node.admin.audit(kind="recurrence")).items) == changes


async def test_calls_with_one_token_store_one(node):
    assert len({(await node.admin.publish("paid", "key", CANARY, token="t")).id for _ in range(2)}) == 1
    assert len({(await node.admin.send("inbox", "key", CANARY, token="t")).id for _ in range(2)}) == 1


async def test_a_result_that_the_fallback_looked_up_is_undone_once(node):
    calls, undone = [], []

    async def charge() -> str:
        calls.append(1)
        await asyncio.sleep(60 if len(calls) == 1 else 0)
        return "receipt"

    async def look_up(error) -> str:
        return "receipt"

    async def refund(receipt):
        undone.append(receipt)

    @node.handler("pay", retry=ONCE)
    async def pay(job: Job[None]) -> None:
        await job.step("charge", charge, timeout=0.3, fallback=look_up, compensate=refund)
        raise ValueError

    await reaches(await node.schedule("pay"), "failed")
    assert (len(calls), undone) == (2, ["receipt"])


async def test_a_retry_reopens_the_step_whose_result_could_not_be_stored(make_node):
    async def charge() -> int:
        return "no number"

    async def pay(job: Job[None]) -> None:
        with suppress(SerializationError):
            await job.step("charge", charge, compensate=lambda _: None)

    async def plan_of(node, job_id):
        return [
            (step.name, step.action, step.reason, step.new_key)
            for step in (await node.job(job_id).preview_retry()).steps
        ]

    ids, plans = [], []
    for serializer in (None, Encrypted(OLD)):
        node = make_node(serializer=serializer)
        node.handler("pay")(pay)
        async with node:
            ids.append((await reaches(await node.schedule("pay"), "failed")).id)
            plans.append(await plan_of(node, ids[-1]))
    async with make_node(serializer=Encrypted([NEW, OLD]), work=False) as node:
        await node.admin.reencrypt()
        plans += [await plan_of(node, job_id) for job_id in ids]
    assert plans == [[("charge", "rerun", "undone", True)]] * 4
