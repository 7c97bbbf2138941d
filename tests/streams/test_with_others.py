"""Streams in worker processes, in other libraries' transactions, and under shared limits."""

import os

from bikesched import Limit, RetryAfter, current_step
from tests.integrations.test_blocking_transactions import using  # noqa: F401 (a fixture)
from tests.steps.helpers import start
from tests.streams.reading import TOKENS, read, shown, story


def count_and_die_once():
    step = current_step()
    for n in range(50):
        step.emit(TOKENS, f"{step.attempt}.{n}")
    if step.attempt == 1:
        os._exit(1)


async def test_the_items_of_a_worker_process_that_dies_are_retracted(node):
    async def handler(job):
        await job.step("count", count_and_die_once, process=True)

    handle = await start(node, handler)
    assert shown(await read(handle)) == story(await read(handle)) == [f"2.{n}" for n in range(50)]


async def test_a_blocking_transaction_keeps_its_items(node, using):  # noqa: F811
    def write(session):
        current_step().emit(TOKENS, f"try {current_step().attempt}")
        if current_step().attempt == 1:
            raise ConnectionError

    async def handler(job):
        await job.transaction("write", write, using=using)

    handle = await start(node, handler)
    assert shown(await read(handle)) == story(await read(handle)) == ["try 2"]


async def test_an_attempt_that_is_told_to_try_later_is_retracted(node):
    calls = []

    async def ask():
        calls.append(current_step().emit(TOKENS, f"call {len(calls)}"))
        if len(calls) < 3:
            raise RetryAfter(0.01)

    async def handler(job):
        await job.step("ask", ask, limits=Limit("model", concurrency=1))

    handle = await start(node, handler)
    assert shown(await read(handle)) == story(await read(handle)) == ["call 2"]
