"""Agents whose model follows a script."""

import json

from pydantic_ai import Agent, ModelRequest, ModelResponse, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from bikesched.contrib.pydantic_ai import BikeschedDurability

WAYS = ["run", "run_stream", "run_stream_events", "iter"]


def call(tool, id=None, **arguments):
    return ToolCallPart(tool, arguments, id or tool)


class Script(FunctionModel):
    """Makes each turn's calls in one response. Then it answers with the prompt, and the results of the last turn."""

    def __init__(self, *turns):
        super().__init__(self._respond, stream_function=self._stream)
        self.turns = turns
        self.requests = 0
        self.errors = []  # raised by the next requests, in a stream after its first word

    def _parts(self, messages):
        self.requests += 1
        start = max(index for index, message in enumerate(messages) if _prompts(message))
        turn = sum(isinstance(message, ModelResponse) for message in messages[start:])
        if turn < len(self.turns):
            return self.turns[turn]
        results = [str(part.content) for part in messages[-1].parts] if turn else []
        return [TextPart(" ".join(_prompts(messages[start]) + results))]

    async def _respond(self, messages, info):
        parts = self._parts(messages)
        if self.errors:
            raise self.errors.pop(0)
        return ModelResponse(parts=list(parts))

    async def _stream(self, messages, info):
        for index, part in enumerate(self._parts(messages)):
            if isinstance(part, ToolCallPart):
                yield {index: DeltaToolCall(part.tool_name, json.dumps(part.args), tool_call_id=part.tool_call_id)}
                continue
            for number, word in enumerate(part.content.split()):
                yield f" {word}" if number else word
                if self.errors:
                    raise self.errors.pop(0)


def _prompts(message):
    parts = message.parts if isinstance(message, ModelRequest) else []
    return [part.content for part in parts if isinstance(part, UserPromptPart)]


def durable_agent(model, *tools, capabilities=(), **options):
    return Agent(model, name="bot", tools=tools, capabilities=[*capabilities, BikeschedDurability(**options)])


def asking(agent, prompt="go", **options):
    """A handler that runs the agent once."""

    async def ask(job):
        return (await agent.run(prompt, **options)).output

    return ask


async def output_of(agent, way):
    if way == "run":
        return (await agent.run("go")).output
    async with getattr(agent, way)("go") as run:
        if way == "run_stream":
            return await run.get_output()
        seen = [each async for each in run]
        return run.result.output if way == "iter" else seen[-1].result.output


async def steps_of(handle):
    return {step.name: step for step in (await handle.info()).steps}
