"""Checking again and again."""

from datetime import UTC, datetime

from tests.steps.helpers import PATIENCE, error_of, result_of, start
from tests.support.nodes import reaches
from tests.support.waiting import until


async def test_only_none_and_false_mean_not_ready_and_only_errors_in_a_row_count(node):
    answers = [None, OSError(), OSError(), False, OSError(), OSError(), 0]

    async def check():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    async def handler(job):
        value = await job.poll("status", check, every=0.01)
        await job.sleep("replay", 0.02)
        return [value]

    assert await result_of(node, handler) == [0]
    assert answers == []


async def test_an_event_checks_at_once_and_the_pause_doubles_up_to_its_limit(node):
    checks = []

    async def handler(job):
        return await job.poll(
            "status", lambda: checks.append(1) or len(checks) == 5, every=100, max_every=300, wake_on=("changed", 1)
        )

    handle = await start(node, handler)
    pauses = []
    for count in range(1, 5):
        await until(lambda count=count: len(checks) == count)
        pauses.append(round(((await reaches(handle, "waiting")).run_at - datetime.now(UTC)).total_seconds(), -2))
        await node.publish("changed", 1)
    assert await handle.result(PATIENCE) is True
    assert pauses == [100, 200, 300, 300]


async def test_there_is_a_last_check_at_the_deadline(node):
    checks = []

    async def handler(job):
        await job.poll("status", checks.append, 1, every=600, timeout=0.1)

    assert (await error_of(await start(node, handler))).type == "WaitTimeout"
    assert checks == [1, 1]
