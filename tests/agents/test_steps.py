"""Which steps an agent makes, and that a replay finds them again."""

import asyncio

import pytest
from pydantic_ai import (
    AbstractToolset,
    Agent,
    FunctionToolset,
    ModelResponse,
    RunContext,
    TextPart,
    Tool,
    ToolDefinition,
    ToolsetTool,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapperCapability
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import CombinedToolset, DynamicToolset
from pydantic_core import SchemaValidator, core_schema

from bikesched import InvalidArgument, Retracted, Stream, current_step
from bikesched.contrib.pydantic_ai import BikeschedDurability
from bikesched.testing import Harness
from tests.agents.scripts import Script, asking, call, durable_agent, steps_of
from tests.steps.helpers import PATIENCE, declare, error_of, result_of, start
from tests.support.nodes import reaches

TOKENS = Stream("tokens", str)


async def look() -> str:
    return "seen"


async def test_tools_side_by_side_and_several_runs_replay_after_every_step(make_node, dsn):
    calls = []

    async def echo(text: str) -> str:
        calls.append(text)
        return text

    model = Script([call("echo", "a", text="A"), call("echo", "b", text="B")], [call("echo", "a", text="C")])
    agent = durable_agent(model, echo)

    async def twice(job):
        first = await agent.run("one")
        second = await agent.run("two", message_history=first.all_messages())
        return [first.output, second.output]

    node = make_node()
    declare(node, twice)
    async with Harness(node, replay=True):
        handle = await node.schedule("twice")
        assert await handle.result(PATIENCE) == ["one C", "two C"]
        labels = ["model", "tool:echo:a", "tool:echo:b", "model#2", "tool:echo:a#2", "model#3"]
        assert set(await steps_of(handle)) == {f"bot#{run}/{label}" for run in (1, 2) for label in labels}
    assert (sorted(calls), model.requests) == (list("AABBCC"), 6)


@pytest.mark.parametrize("named", [False, True])
async def test_runs_in_branches_keep_their_answers_when_a_replay_starts_them_in_another_order(node, named):
    model, orders = Script(), [("b", "a"), ("a", "b")]
    agent = durable_agent(model)

    async def in_branches(job):
        runs = {key: asyncio.create_task(agent.run(key, run_id=key if named else None)) for key in orders.pop()}
        await asyncio.wait(runs.values())
        await job.sleep("pause", 0.3)
        return {key: run.result().output for key, run in runs.items()}

    assert await result_of(node, in_branches) == {"a": "a", "b": "b"}
    assert (orders, model.requests) == ([], 2)


@pytest.mark.parametrize("pause", [0, 0.1])
async def test_a_race_between_an_agent_and_a_wait_has_the_same_winner_on_a_replay(node, pause):
    agent, winners = durable_agent(Script([call("look")]), look), []

    @agent.instructions
    async def slowly() -> str:
        await asyncio.sleep(pause)
        return "Be brief."

    async def racing(job):
        async def bystander():
            await job.wait_for_event("late", "late", job.id)
            winners.append("wait")

        late = asyncio.create_task(bystander())
        await agent.run("go")
        winners.append("agent")
        await late
        await job.sleep("pause", 0.3)

    handle = await start(node, racing)
    await reaches(handle, "waiting")
    await node.publish("late", handle.id)
    await handle.result(PATIENCE)
    assert winners == ["agent", "agent", "wait", "agent", "wait"]


@pytest.mark.parametrize(("run_id", "message"), [(None, "Give each a run_id="), ("same", "run_id 'same' at once")])
async def test_runs_that_could_not_be_told_apart_are_refused(node, run_id, message):
    agent = durable_agent(Script())

    async def alike(job):
        await asyncio.gather(*(agent.run("go", deps=deps, run_id=run_id) for deps in "ab"))

    assert message in (await error_of(await start(node, alike))).message


@pytest.mark.parametrize("other", [{}, {"instructions": "Be brief."}, {"model_settings": {"temperature": 1}}], ids=str)
async def test_branches_that_share_a_prompt_must_ask_the_same(node, other):
    agent = durable_agent(Script())

    async def sample(job):
        return [run.output for run in await asyncio.gather(agent.run("go"), agent.run("go", **other))]

    if other:
        assert "Give each a run_id=" in (await error_of(await start(node, sample))).message
    else:
        assert await result_of(node, sample) == ["go", "go"]


@pytest.mark.parametrize("wrapped", [False, True])
async def test_a_toolset_that_cannot_be_recorded_is_refused_unless_it_is_wrapped(node, wrapped):
    calls = []

    class Payments(AbstractToolset):
        id = "payments"

        async def get_tools(self, ctx):
            validator = SchemaValidator(core_schema.any_schema())
            return {
                "pay": ToolsetTool(
                    toolset=self, tool_def=ToolDefinition(name="pay"), max_retries=0, args_validator=validator
                )
            }

        async def call_tool(self, name, tool_args, ctx, tool):
            calls.append(name)
            return "paid"

    toolset = DynamicToolset(lambda ctx: Payments(), id="dynamic") if wrapped else Payments()
    agent = Agent(Script([call("pay")]), name="bot", toolsets=[toolset], capabilities=[BikeschedDurability()])

    async def pays(job):
        output = (await agent.run("go")).output
        await job.sleep("replay", 0.3)
        return output

    if wrapped:
        assert await result_of(node, pays) == "go paid"
    else:
        assert "would run on every replay" in (await error_of(await start(node, pays))).message
    assert calls == ["pay"] * wrapped
    assert (await agent.run("go")).output == "go paid"


@pytest.mark.parametrize(
    ("how", "runs", "refusal"),
    [
        ({"id": "payments"}, 1, None),
        ({"id": "payments", "outermost": True, "hook": "get_toolset"}, 1, None),
        ({"durable": False}, 2, None),
        ({}, 0, "an id of its own"),
        ({"prefix": "shop"}, 0, "an id of its own"),
        ({"dynamic": True}, 0, "an id of its own"),
        ({"id": "payments", "outermost": True}, 0, "return it from get_toolset"),
        ({"id": "payments", "nested": True}, 0, "directly in the agent's capabilities"),
        ({"id": "payments", "nested": True, "hook": "get_toolset"}, 0, "Give the agent"),
        ({"id": "payments", "nested": True, "hook": "constructor"}, 1, None),
    ],
    ids=str,
)
async def test_a_toolset_that_a_capability_adds_is_recorded_or_refused(node, how, runs, refusal):
    calls = []

    async def pay() -> str:
        calls.append("pay")
        return "paid"

    tools = FunctionToolset([Tool(pay, durable=how.get("durable"))], id=how.get("id"))
    added = DynamicToolset(lambda ctx: tools) if "dynamic" in how else tools
    added = added.prefixed(how["prefix"]) if "prefix" in how else added

    class Paying(AbstractCapability):
        def get_ordering(self):
            return CapabilityOrdering(position="outermost" if "outermost" in how else None)

        def get_toolset(self):
            return added if how.get("hook") == "get_toolset" else None

        def get_wrapper_toolset(self, toolset):
            return None if "hook" in how else CombinedToolset([toolset, added])

    durability = WrapperCapability(BikeschedDurability()) if "nested" in how else BikeschedDurability()
    model = Script([call("shop_pay" if "prefix" in how else "pay")])
    own = [added] if how.get("hook") == "constructor" else []
    agent = Agent(model, name="bot", toolsets=own, capabilities=[Paying(), durability])

    async def pays(job):
        await agent.run("go")
        await job.sleep("replay", 0.3)

    if refusal is None:
        await result_of(node, pays)
    else:
        assert refusal in (await error_of(await start(node, pays))).message
    assert len(calls) == runs
    assert (await agent.run("go")).output == "go paid"


async def test_run_ids_survive_a_replay_and_differ_after_a_restart(node):
    agent, ids = durable_agent(Script()), []

    async def restarting(job):
        result = await agent.run("go")
        ids.append((result.run_id, result.conversation_id))
        await job.sleep("pause", 0.3)
        if not job.restarts:
            await job.restart(None)

    await result_of(node, restarting)
    assert ids[0] == ids[1] != ids[2] == ids[3]


async def test_any_tool_call_id_makes_a_name(node):
    ids = ["x" * 500, "x" * 501, "new\nline", "nul\0"]

    async def echo(text: str) -> str:
        return text

    model = Script([call("echo", id, text=str(number)) for number, id in enumerate(ids)])
    assert await result_of(node, asking(durable_agent(model, echo))) == "go 0 1 2 3"


async def test_a_tool_keeps_its_key_over_retries_and_no_other_call_has_it(node):
    keys = {"flaky": [], "steady": []}

    def pay(kind: str) -> str:
        keys[kind].append(current_step().key)
        if keys[kind] is keys["flaky"] and len(keys[kind]) < 3:
            raise ConnectionError
        return "paid"

    model = Script([call("pay", kind, kind=kind) for kind in keys])
    assert await result_of(node, asking(durable_agent(model, pay))) == "go paid paid"
    assert keys["flaky"] == [keys["flaky"][0]] * 3
    assert len(keys["steady"]) == 1 and keys["steady"][0] not in keys["flaky"]


async def test_tokens_are_streamed_and_those_of_a_failed_request_are_retracted(node):
    seen = asyncio.Event()

    class Breaks(Script):
        async def _stream(self, messages, info):
            if len(messages) > 1 and not seen.is_set():
                yield "wrong"
                await seen.wait()
                raise ConnectionError
            async for piece in super()._stream(messages, info):
                yield piece

    handle = await start(node, asking(durable_agent(Breaks([call("look")]), look, tokens=TOKENS)))
    read = []
    async for item in handle.stream(TOKENS):
        read.append("retracted" if isinstance(item, Retracted) else item.value)
        seen.set()
    assert read == ["wrong", "retracted", "go", " seen"]
    assert list(await steps_of(handle)) == ["bot#1/model", "bot#1/tool:look:look", "bot#1/model#2"]


async def test_an_event_handler_gets_each_event_once_beside_the_tokens(node):
    events = []

    async def listen(ctx, stream):
        async for event in stream:
            if event.event_kind.startswith("function_tool"):
                events.append((event.event_kind, event.tool_call_id))

    model = Script([call("look", "a"), call("look", "b")])
    agent = durable_agent(model, look, tokens=TOKENS, event_stream_handler=listen)

    async def then_sleeps(job):
        await agent.run("go")
        await job.sleep("pause", 0.3)

    handle = await start(node, then_sleeps)
    assert [item.value async for item in handle.stream(TOKENS)] == ["go", " seen", " seen"]
    assert sorted(events) == [(kind, id) for kind in ("function_tool_call", "function_tool_result") for id in "ab"]


async def test_the_pause_between_polls_of_a_background_response_is_a_sleep(node):
    responses = [ModelResponse([TextPart("ready")]), ModelResponse([], state="suspended", provider_response_id="r")]

    class Background(FunctionModel):
        def continuation_delay(self, response):
            return 0.3

    handle = await start(node, asking(durable_agent(Background(lambda *_: responses.pop()))))
    assert await handle.result(PATIENCE) == "ready"
    assert list(await steps_of(handle)) == ["bot#1/model", "bot#1/sleep", "bot#1/model#2"]


async def test_outside_a_handler_or_inside_a_step_an_agent_makes_no_steps(node):
    inner = durable_agent(Script(), tokens=TOKENS)
    assert (await inner.run("alone")).output == "alone"

    async def delegate(ctx: RunContext) -> str:
        return (await inner.run("inner")).output

    handle = await start(node, asking(durable_agent(Script([call("delegate")]), delegate)))
    assert await handle.result(PATIENCE) == "go inner"
    assert len(await steps_of(handle)) == 3

    def blocking(job):
        return asyncio.run(inner.run("blocking")).output

    assert await result_of(node, blocking) == "blocking"


async def test_a_toolset_that_is_added_to_one_run_is_refused(node):
    async def pay() -> None:
        raise AssertionError

    handler = asking(durable_agent(Script([call("pay")])), toolsets=[FunctionToolset([pay])])
    handle = await start(node, handler)
    assert "cannot be added at runtime" in (await error_of(handle)).message


async def test_step_options_are_checked_and_a_tool_overrides_them(node):
    with pytest.raises(InvalidArgument, match=r"tool_steps takes .*timeout, and not 'timout'"):
        BikeschedDurability(tool_steps={"timout": 1})
    with pytest.raises(InvalidArgument, match="tokens must be a Stream"):
        BikeschedDurability(tokens="tokens")

    async def hang() -> None:
        await asyncio.Event().wait()

    tool = Tool(hang, metadata={"bikesched": {"timeout": 0.01}})
    handle = await start(node, asking(durable_agent(Script([call("hang")]), tool, tool_steps={"timeout": 600})))
    assert "passed its timeout of 0.01 s" in (await error_of(handle)).message
