"""The names of an agent's steps, such as `support#2/tool:refund:call_7`. Jobs in flight depend on them.

A replay may start concurrent work in another order, so such work never shares a counter. Each run of an agent has its
own prefix, and within a run each tool call is named by its id, which the model's recorded response fixes.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any
from uuid import uuid5
from weakref import WeakKeyDictionary, ref

from pydantic_ai import ModelMessage, RunContext, TextPart, UserPromptPart
from pydantic_ai import durable_exec as durable
from pydantic_core import to_json

from bikesched import UsageError, current_job
from bikesched._run.branches import this_task
from bikesched._run.outcome import permanent
from bikesched._run.view import RunView

MAX_PART = 48  # a name has three parts that others choose, and with a failure handler's prefix at most 200 characters


@dataclass(slots=True)
class AgentRun:
    """One run of an agent, within one run of its job."""

    prefix: str
    active: bool = False
    family: str | None = None  # for a run in a branch: what its prefix shares with runs of the same conversation
    task: object = None  # and the task that started it
    _uses: Counter[str] = field(default_factory=Counter)

    def next_name(self, label: str) -> str:
        self._uses[label] += 1
        return f"{self.prefix}/{label}" + (f"#{self._uses[label]}" if self._uses[label] > 1 else "")


class AgentRuns:
    """Tells apart the runs of agents in one run of a job."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._runs: dict[tuple[str, str | None], AgentRun] = {}  # by the agent's name and the run's id
        self._branches: dict[str | None, object] = {}  # the task that started each run which has no prefix yet
        self._first_inputs: dict[tuple[str, str], tuple[object, object]] = {}  # by family and kind: a task's inputs

    def default_run_id(self, agent: str) -> str:
        """Called in the task that starts a run. The handler's own runs come in a fixed order, and are numbered."""
        job, task = current_job(), this_task()
        in_order = task is RunView(job).handler_task
        prefix = self._numbered(shortened(agent) if in_order else f"{agent} in a branch")
        run_id = str(uuid5(job.id, f"{job.restarts}:{prefix}"))
        if in_order:
            self._runs[agent, run_id] = AgentRun(prefix)
        else:
            self._branches[run_id] = ref(task)
        return run_id

    def of(self, agent: str, ctx: RunContext[Any]) -> AgentRun:
        if (run := self._runs.get((agent, ctx.run_id))) is None:
            if (task := self._branches.pop(ctx.run_id, None)) is None:
                run = AgentRun(shortened(f"{agent}:{ctx.run_id}"))
            else:
                run = self._named_by_conversation(agent, ctx, task)
            self._runs[agent, ctx.run_id] = run
        return run

    def check_first_request(self, agent: str, run: AgentRun, request: durable.ModelRequestParams) -> None:
        """Only the request shows a run's instructions, settings and type of output."""
        parameters = request.model_request_parameters
        parts = [part for message in request.messages for part in message.parts]
        inputs = (
            {name: value for name, value in (request.model_settings or {}).items() if name != "timeout"},
            (parameters.output_object, parameters.output_tools, parameters.function_tools),
            getattr(request.messages[-1], "instructions", None),
            [(getattr(part, "content", None), getattr(part, "args", None)) for part in parts],
        )
        self._refuse_unless_alike(agent, run, "other instructions, settings, history or output", inputs)

    def _named_by_conversation(self, agent: str, ctx: RunContext[Any], task: object) -> AgentRun:
        said = to_json([_texts(ctx.messages), ctx.prompt], bytes_mode="base64", fallback=lambda _: None)
        family = shortened(f"{agent}@{_digest(said)}")
        run = AgentRun(self._numbered(family), family=family, task=task)
        self._refuse_unless_alike(agent, run, "other deps or another model", (ctx.deps, ctx.model.model_name))
        return run

    def _refuse_unless_alike(self, agent: str, run: AgentRun, difference: str, inputs: object) -> None:
        if run.family is None:
            return
        first_task, first_inputs = self._first_inputs.setdefault((run.family, difference), (run.task, inputs))
        if run.task != first_task and inputs != first_inputs:
            raise permanent(
                UsageError(
                    f"two branches run the agent {agent!r} with the same prompt, but with {difference}, "
                    "so a replay could swap their answers. Give each a run_id= that is the same on every replay"
                )
            )

    def _numbered(self, name: str) -> str:
        self._counts[name] += 1
        return f"{name}#{self._counts[name]}"


_by_handler: WeakKeyDictionary[asyncio.Task[None], AgentRuns] = WeakKeyDictionary()


def agent_runs() -> AgentRuns:
    view = RunView(current_job())
    if (runs := _by_handler.get(view.handler_task)) is None:
        runs = _by_handler[view.handler_task] = AgentRuns()
        view.order_slow_branches()
    return runs


def label_of(operation: durable.DurableOperationId, params: Any, tool_call_id: str | None) -> str:
    """What an operation's step is called within its run. Those of one label follow each other, and are counted."""
    match operation:
        case durable.ModelRequestId():
            parts = ["model"]
        case durable.ModelCountTokensId():
            parts = ["count-tokens"]
        case durable.ModelCompactMessagesId():
            parts = ["compact"]
        case durable.ModelCancelSuspendedResponseId():
            parts = ["cancel-response"]
        case durable.ToolsetCallToolId():
            parts = ["tool", params.name]
        case durable.ToolsetValidateToolArgumentsId():
            parts = ["validate", params.name]
        case durable.ToolsetGetToolsId():
            parts = ["list-tools", operation.toolset_id]
        case durable.ToolsetGetInstructionsId():
            parts = ["instructions", operation.toolset_id]
        case durable.CapabilityOperationId():
            parts = ["capability", f"{operation.capability_id}.{operation.operation}"]
        case durable.EventStreamHandlerId():
            parts, tool_call_id = ["event", params.event.event_kind], getattr(params.event, "tool_call_id", None)
        case _:
            parts = [type(operation).__name__]
    return label(*parts, tool_call_id)


def label(*parts: str | None) -> str:
    return ":".join(shortened(part) for part in parts if part)


def shortened(text: str) -> str:
    """The text itself if a step's name can hold it, and otherwise its start and a digest. A model may write any id."""
    if len(text) <= MAX_PART and text.isprintable():
        return text
    start = "".join(filter(str.isprintable, text[: MAX_PART - 17]))
    return f"{start}~{_digest(text.encode(errors='backslashreplace'))}"


def _texts(messages: list[ModelMessage]) -> list[object]:
    """What was said, without the timestamps, which a replay makes anew."""
    parts = (part for message in messages for part in message.parts)
    return [part.content for part in parts if isinstance(part, UserPromptPart | TextPart)]


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]
