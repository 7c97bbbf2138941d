"""A run that waits for an answer releases its job."""

import asyncio
from datetime import timedelta

import pytest
from pydantic_ai import CallDeferred, DeferredToolResults, Tool
from pydantic_ai.capabilities import HandleDeferredToolCalls

from bikesched import InvalidArgument, JobCancelled, Stream
from bikesched.contrib.pydantic_ai import fail_external_event, resolve_external_event
from tests.agents.scripts import WAYS, Script, asking, call, durable_agent, output_of
from tests.steps.helpers import PATIENCE, error_of, note, start
from tests.support.nodes import reaches
from tests.support.waiting import until

APPROVED = DeferredToolResults(approvals={"pay": True})


class Desk:
    """An agent that looks something up, and beside that asks whether it may pay."""

    def __init__(self, timeout=None, **options):
        self.tokens, self.log = [], []

        async def pay() -> str:
            return await note(self.log, "paid")

        async def look() -> str:
            return await note(self.log, "looked")

        async def outside() -> None:
            raise CallDeferred

        async def ask(ctx, requests, token):
            self.tokens.append(token)

        self.model = Script([call("pay"), call("look")])
        tools, capabilities = (
            (Tool(pay, requires_approval=True), look, outside),
            [HandleDeferredToolCalls(ask, timeout=timeout)],
        )
        self.agent = durable_agent(self.model, *tools, capabilities=capabilities, **options)

    async def waiting(self, node, handler=None):
        handle = await start(node, handler or asking(self.agent))
        await reaches(handle, "waiting")
        return handle


@pytest.mark.parametrize("tokens", [None, Stream("tokens", str)])
async def test_the_job_waits_with_no_attempt_spent_and_the_first_answer_counts(node, tokens, caplog):
    desk = Desk(tokens=tokens)
    handle = await desk.waiting(node)
    assert desk.log == ["looked"]
    first = await resolve_external_event(node, desk.tokens[0], APPROVED)
    assert await fail_external_event(node, desk.tokens[0], "too late") == first
    assert sorted((await handle.result(PATIENCE)).split()) == ["go", "looked", "paid"]
    assert (desk.log, len(desk.tokens), desk.model.requests) == (["looked", "paid"], 1, 2)
    assert (await handle.info()).attempt == 1
    assert [record.message for record in caplog.records if record.levelname in ("WARNING", "ERROR")] == []


async def test_silence_or_a_failure_denies_the_call(node):
    desk = Desk(timeout=timedelta(seconds=0.3))
    assert "there was no answer" in await (await start(node, asking(desk.agent))).result(PATIENCE)

    async def refused(job):
        return (await other.agent.run("go")).output

    other = Desk()
    handle = await other.waiting(node, refused)
    await asyncio.to_thread(fail_external_event, node.sync, other.tokens[0], "the office is shut")
    assert "the office is shut" in await handle.result(PATIENCE)
    assert desk.log == other.log == ["looked"]


async def test_a_result_that_looks_like_one_of_pydantic_ais_own_stays_plain(node):
    desk, result = Desk(), {"kind": "model-retry", "message": "no"}
    desk.model.turns = [[call("outside")]]
    handle = await desk.waiting(node)
    await resolve_external_event(node, desk.tokens[0], DeferredToolResults(calls={"outside": result}))
    assert await handle.result(PATIENCE) == f"go {result}"


async def test_a_wrong_answer_fails_the_job_which_can_then_ask_again(node):
    desk = Desk()
    handle = await desk.waiting(node)
    with pytest.raises(InvalidArgument, match="no JSON form"):
        await resolve_external_event(node, desk.tokens[0], object())
    await resolve_external_event(node, desk.tokens[0], DeferredToolResults(approvals={"other": True}))
    assert "is not valid" in (await error_of(handle)).message
    await handle.retry(from_step="bot#1/wait:deferred_tool_calls:token")
    await until(lambda: len(desk.tokens) == 2)
    await resolve_external_event(node, desk.tokens[1], APPROVED)
    await handle.result(PATIENCE)
    assert desk.log == ["looked", "paid"]


async def test_a_job_that_is_cancelled_while_it_waits_does_not_pay(node):
    desk = Desk()
    handle = await desk.waiting(node)
    await handle.cancel()
    await resolve_external_event(node, desk.tokens[0], APPROVED)
    with pytest.raises(JobCancelled):
        await handle.result(PATIENCE)
    assert desk.log == ["looked"]


@pytest.mark.parametrize("way", WAYS[1:])
async def test_each_way_to_run_an_agent_can_be_suspended(node, way):
    desk = Desk()

    async def drive(job):
        return await output_of(desk.agent, way)

    handle = await desk.waiting(node, drive)
    await resolve_external_event(node, desk.tokens[0], APPROVED)
    assert "paid" in await handle.result(PATIENCE)
    assert (desk.log, desk.model.requests) == (["looked", "paid"], 2)
