"""Errors and cancellation on their way through pydantic-ai's tasks."""

import asyncio
import time

import pytest
from pydantic_ai import DeferredToolRequests, ModelRetry, RunContext, Tool, UsageLimits, exceptions
from pydantic_ai.capabilities import AbstractCapability, ModelFallback, durable_operation
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError

from bikesched import ErrorInfo, JobCancelled, Limit, PermanentError, Retry, StepFailed, current_job
from bikesched.contrib.pydantic_ai._errors import note_model_error, noted_model_error
from tests.agents.scripts import WAYS, Script, asking, call, durable_agent, output_of, steps_of
from tests.steps.helpers import PATIENCE, error_of, note, refuse, result_of, start
from tests.support.waiting import until


@pytest.mark.parametrize("signal", [ModelRetry("again"), exceptions.ApprovalRequired(), exceptions.CallDeferred()])
async def test_a_tool_that_steers_the_agent_has_succeeded(node, signal):
    async def steer() -> None:
        raise signal

    agent = durable_agent(Script([call("steer")]), steer)

    async def steered(job):
        output = (await agent.run("go", output_type=[str, DeferredToolRequests])).output
        return output if isinstance(output, str) else [len(output.approvals), len(output.calls)]

    handle = await start(node, steered)
    expected = {"ModelRetry": "go again", "ApprovalRequired": [1, 0], "CallDeferred": [0, 1]}[type(signal).__name__]
    assert await handle.result(PATIENCE) == expected
    assert {(step.state, step.attempts) for step in (await steps_of(handle)).values()} == {("succeeded", 1)}


async def test_so_has_a_durable_hook(node):
    class Guard(AbstractCapability):
        id = "guard"

        @durable_operation("check")
        async def check(self) -> None:
            raise ModelRetry("not allowed")

        async def before_tool_execute(self, ctx, **_):
            await self.check()

    async def pay() -> None:
        raise AssertionError

    handle = await start(node, asking(durable_agent(Script([call("pay")]), pay, capabilities=[Guard()])))
    assert await handle.result(PATIENCE) == "go not allowed"
    assert (await steps_of(handle))["bot#1/capability:guard.check:pay"].attempts == 1


async def test_a_failed_tool_fails_the_job_and_a_retry_by_hand_runs_only_that(node):
    log, mended = [], False

    async def work(name: str) -> str:
        if name == "b" and not mended:
            await until(lambda: handle and "a" in log)
            await until(has_recorded_a)
            raise PermanentError("broken")
        return await note(log, name)

    async def has_recorded_a():
        return "bot#1/tool:work:a" in await steps_of(handle)

    handle, model = None, Script([call("work", name, name=name) for name in "ab"])
    handle = await start(node, asking(durable_agent(model, work)))
    error = await error_of(handle)
    assert (error.type, error.message) == ("StepFailed", "step 'bot#1/tool:work:b' failed: PermanentError: broken")
    mended = True
    assert await handle.retry()
    assert await handle.result(PATIENCE) == "go a b"
    assert (log, model.requests) == (["a", "b"], 2)


async def test_a_refused_request_spends_no_attempts_and_can_be_retried_by_hand(node):
    model = Script()
    model.errors = [
        ModelHTTPError(503, "m"),
        ModelHTTPError.for_category(exceptions.ModelAuthenticationError, status_code=401, model_name="m"),
    ]
    handle = await start(node, asking(durable_agent(model)))
    assert (await error_of(handle)).type == "ModelAuthenticationError"
    assert (model.requests, (await handle.info()).attempt) == (2, 1)
    assert await handle.retry()
    assert await handle.result(PATIENCE) == "go"


async def test_the_pause_that_a_provider_asks_for_uses_no_attempt(node):
    model = Script()
    model.errors = [ModelHTTPError(429, "m", retry_after=0.1) for _ in range(2)]
    assert await result_of(node, asking(durable_agent(model)), retry=Retry(attempts=1)) == "go"
    assert model.requests == 3


async def test_model_requests_share_a_limit(node):
    running, most = set(), []

    class Counted(Script):
        async def _respond(self, messages, info):
            running.add(id(messages))
            await asyncio.sleep(0.05)
            most.append(len(running))
            running.remove(id(messages))
            return await super()._respond(messages, info)

    agent = durable_agent(Counted(), model_steps={"limits": Limit("model", concurrency=1)})

    async def three(job):
        return [run.output for run in await asyncio.gather(*map(agent.run, "abc"))]

    assert (await result_of(node, three), most) == (["a", "b", "c"], [1, 1, 1])


async def test_a_fallback_model_does_not_wait_for_all_of_the_jobs_attempts(node):
    first, second = Script(), Script()
    first.errors = [ModelHTTPError(503, "m") for _ in range(10)]
    agent = durable_agent(first, capabilities=[ModelFallback(second)], models={"second": second})
    assert await result_of(node, asking(agent), retry=Retry()) == "go"
    assert (first.requests, second.requests) == (2, 1)


def model_errors():
    yield ModelHTTPError(418, "m", {"error": "é\nModel error: {}"})
    yield ModelHTTPError(500, "m", "x" * 50_000)
    yield exceptions.ModelRequestTimeout("m", 3)
    yield exceptions.ModelFeatureUnsupportedError("m", "audio", "it cannot hear")
    yield ModelHTTPError.for_category(exceptions.ModelRateLimitError, status_code=429, model_name="m", retry_after=7)
    for name, kind in vars(exceptions).items():
        is_public = isinstance(kind, type) and issubclass(kind, ModelAPIError) and not name.startswith("_")
        if is_public and name not in ("ModelHTTPError", "ModelRequestTimeout", "ModelFeatureUnsupportedError"):
            yield kind("m", "it broke")


def test_a_models_error_is_rebuilt_from_the_failed_step():
    for error in model_errors():
        note_model_error(error)
        stored = ErrorInfo.of(error)
        rebuilt = noted_model_error(StepFailed("step", stored))
        assert (type(rebuilt), str(rebuilt), rebuilt.retry_after) == (type(error), stored.message, error.retry_after)
        assert rebuilt.body == (error.body if isinstance(error.body, dict) else None)


async def test_a_usage_limit_fails_the_job_at_once(node):
    async def look() -> None: ...

    agent = durable_agent(Script([call("look")]), look)
    handle = await start(node, asking(agent, usage_limits=UsageLimits(request_limit=1)))
    assert (await error_of(handle)).type == "UsageLimitExceeded"
    assert (await handle.info()).attempt == 1


async def test_a_result_with_no_json_form_fails_at_once(node):
    calls = []

    async def odd():
        return await note(calls, object())

    error = await error_of(await start(node, asking(durable_agent(Script([call("odd")]), odd))))
    assert "has no JSON form" in error.message and len(calls) == 1


async def test_a_cancel_stops_the_tools_and_undoes_what_one_has_done(node):
    log = []

    async def book(ctx: RunContext) -> str:
        return await current_job().step(
            ctx.tool_call_id, note, log, "booked", compensate=lambda _: log.append("undone")
        )

    async def hang() -> None:
        log.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            log.append("stopped")

    model = Script([call("book")], [call("hang", "a"), call("hang", "b")])
    handle = await start(node, asking(durable_agent(model, Tool(book, durable=False), hang)))
    await until(lambda: log.count("began") == 2)
    await handle.cancel()
    with pytest.raises(JobCancelled):
        await handle.result(PATIENCE)
    assert log == ["booked", "began", "began", "stopped", "stopped", "undone"]


@pytest.mark.parametrize("way", WAYS)
async def test_an_agent_that_is_slow_between_steps_is_awaited_beside_a_wait_and_while_undoing(node, way):
    agent, log = durable_agent(Script()), []

    @agent.instructions
    def slowly() -> str:
        time.sleep(0.2)
        return "Be brief."

    async def beside_a_wait(job):
        stop = asyncio.create_task(job.wait_for_event("stop", "stop", job.id))
        await output_of(agent, way)
        await job.step("book", note, log, "booked", compensate=lambda _: log.append("undone"))
        stop.cancel()
        await job.step("pay", refuse)

    handle = await start(node, beside_a_wait)
    await error_of(handle)
    assert ((await handle.info()).state, log) == ("failed", ["booked", "undone"])
