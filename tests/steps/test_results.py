"""What a step runs, and what it returns the first time and on a replay."""

import threading
from datetime import UTC, datetime
from functools import partial

import pytest
from pydantic import BaseModel

from bikesched import Retry, StepFailed, UsageError, current_step
from tests.steps.helpers import PATIENCE, declare, error_of, note, result_of, start
from tests.support.nodes import reaches

MOMENT = datetime(2030, 1, 2, 3, 4, 5, 6, UTC)


class Receipt(BaseModel):
    total: int


async def pair(first) -> tuple[int, str]:
    return first, "a"


def receipt() -> Receipt:
    return Receipt(total=3)


async def test_a_replay_gets_the_same_values_and_runs_nothing_again(node):
    runs, calls = [], []

    async def handler(job):
        runs.append(
            [
                await job.step("tuple", partial(pair, 1)),
                await job.step("moment", lambda: MOMENT, returns=datetime),
                await job.step("model", receipt),
                await job.step("none", calls.append, "called"),
                await job.step("odd", lambda: ["\0", float("inf"), 2**80]),
                await job.now("now"),
            ]
        )
        await job.sleep("pause", 0.05)

    await result_of(node, handler)
    first, replay = runs
    assert first == replay
    assert first[:5] == [(1, "a"), MOMENT, Receipt(total=3), None, ["\0", float("inf"), 2**80]]
    assert abs((datetime.now(UTC) - first[5]).total_seconds()) < PATIENCE
    assert calls == ["called"]


async def test_the_result_is_committed_when_step_returns(node, db):
    async def handler(job):
        await job.step("one", receipt)
        return await db.fetchval("SELECT state FROM bikesched_steps WHERE name = 'one'")

    assert await result_of(node, handler) == "succeeded"


async def test_a_plain_function_runs_in_a_thread_and_its_awaitable_on_the_loop(node):
    async def on_the_loop():
        return threading.get_ident()

    async def handler(job):
        plain = await job.step("plain", lambda: [threading.get_ident(), current_step().name])
        return [*plain, await job.step("awaitable", lambda: on_the_loop())]

    thread, name, loop_thread = await result_of(node, handler)
    assert (name, loop_thread) == ("plain", threading.get_ident())
    assert thread != loop_thread
    with pytest.raises(UsageError):
        current_step()


@pytest.mark.parametrize("value", [(1, 2), "\ud800", object()], ids=["tuple", "surrogate", "object"])
async def test_a_result_that_would_come_back_different_fails_the_job_at_once(node, value):
    calls = []

    async def handler(job):
        try:
            await job.step("odd", lambda: calls.append(1) or value, fallback=lambda error: 0)
        except Exception:
            return "swallowed"

    error = await error_of(await start(node, handler))
    assert (error.type, calls) == ("SerializationError", [1])
    assert "step 'odd'" in error.message
    assert value != (1, 2) or "returns=" in error.message


async def test_steps_are_matched_by_name_across_a_deploy(make_node):
    calls = []

    def version(*names):
        async def handler(job):
            results = [await job.step(name, note, calls, name, catch_up=name == "new") for name in names]
            await job.wait_for_event("go", "go", 1)
            return results

        return handler

    old, new = make_node(), make_node()
    await old.start()
    handle = await start(old, version("a", "b", "c"))
    await reaches(handle, "waiting")
    await old.stop()
    declare(new, version("c", "new", "a"))
    await new.start()
    await new.publish("go", 1)
    assert await new.job(handle.id).result(PATIENCE) == ["c", "new", "a"]
    assert calls == ["a", "b", "c", "new"]


async def test_any_exception_text_is_recorded(node):
    def explode():
        raise ValueError("\0\ud800" + "x" * 10**7)

    async def handler(job):
        with pytest.raises(StepFailed) as caught:
            await job.step("explode", explode, retry=Retry(attempts=1))
        return len(caught.value.error.message)

    assert 1000 < await result_of(node, handler) < 10_000
