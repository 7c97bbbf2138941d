"""The capability that makes an agent durable."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextvars import ContextVar
from typing import Any

from pydantic_ai import AbstractToolset, AgentRunResult, AgentStreamEvent, RunContext, ToolCallPart, ToolDefinition
from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CombinedCapability,
    ValidatedToolArgs,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT

from bikesched import PermanentError, Stream, Suspended, UsageError, current_job, current_step
from bikesched._base.arguments import wrong_type
from bikesched._model.typed import StepOptions
from bikesched._run.context import run_summary, running, stepping
from bikesched._run.outcome import permanent
from bikesched.contrib.pydantic_ai._errors import spend_no_attempt_if_hopeless
from bikesched.contrib.pydantic_ai._external_events import Waiter
from bikesched.contrib.pydantic_ai._names import AgentRun, agent_runs
from bikesched.contrib.pydantic_ai._steps import StepBackend, step_options, tool_call_id
from bikesched.contrib.pydantic_ai._toolsets import (
    FOR_AGENTS_OWN,
    AddedToolsetGuard,
    refuse_unguarded,
    refusing_unrecorded,
)

_agent_run: ContextVar[AgentRun] = ContextVar("bikesched.agent_run")


class BikeschedDurability(durable.BaseDurabilityCapability[AgentDepsT]):
    """Add this to an agent's `capabilities`. In a handler, its model requests and tool calls are then steps.

    Anywhere else, and inside a step, the agent runs as it would without it.

    Args:
        tokens: The stream that gets the model's text, piece by piece as it arrives. Its items must admit `str`.
        model_steps: Options of `job.step` for model requests, such as `{"timeout": 120}`.
        tool_steps: The same for tool calls. A tool's `metadata={"bikesched": {...}}` overrides them.
        models: Model instances that a run may choose besides the agent's own, by name.
        event_stream_handler: Gets every event of a run, inside steps, where it can `emit` them.
        name: What the names of the steps start with. The default is the agent's name.
    """

    engine_spec = durable.DurabilityEngineSpec(
        engine_name="bikesched",
        durable_unit_noun="step",
        durable_container_noun="job",
        codec=durable.JSON_CODEC,
        serialization_failure=lambda error: PermanentError(f"the step's result has no JSON form: {error}"),
        # A replay then connects to no MCP server, and a failed connection is a failed attempt of a step.
        toolset_lifecycles={"function": "enter-always", "mcp": "enter-in-durable-unit", "dynamic": "enter-never"},
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        control_flow_error_types=(Suspended,),
    )
    # pydantic-ai has no public switch for this. Without it, the tools that a capability adds run on every replay.
    _records_wrapper_toolset_leaves = True

    def __init__(
        self,
        *,
        tokens: Stream[Any] | None = None,
        model_steps: StepOptions | None = None,
        tool_steps: StepOptions | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(tokens, Stream | None):
            raise wrong_type("tokens", "a Stream", tokens)
        handler = event_stream_handler if tokens is None else _emitting(tokens, event_stream_handler)
        super().__init__(models=models, event_stream_handler=handler, name=name)
        self._model_steps = step_options(model_steps or {}, "model_steps")
        self._tool_steps = step_options(tool_steps or {}, "tool_steps")
        self._records_events = event_stream_handler is not None

    @property
    def in_durable_context(self) -> bool:
        return running.get() is not None and stepping.get() is None and not _is_blocking_handler()

    def get_durable_operation_backend(self) -> StepBackend:
        return StepBackend(self.name, self._model_steps, self._tool_steps, self._records_events)

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        bound = super().for_agent(agent)
        if not any(capability is self for capability in agent.root_capability.capabilities):
            return bound  # the capability that holds this one cannot be both innermost and outermost
        return CombinedCapability([AddedToolsetGuard(self), bound])

    def get_wrapper_toolset(self, toolset: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT] | None:
        wrapped = super().get_wrapper_toolset(toolset)
        return refusing_unrecorded(wrapped or toolset, FOR_AGENTS_OWN) if self.in_durable_context else wrapped

    def get_default_run_id(self) -> str | None:
        return agent_runs().default_run_id(self.name) if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return durable.conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def external_event_waiter(self) -> durable.ExternalEventWaiter:
        return Waiter(_agent_run.get)

    async def durable_sleep(self, seconds: float) -> None:
        await current_job().sleep(_agent_run.get().next_name("sleep"), seconds)

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        run = agent_runs().of(self.name, ctx)
        if run.active:
            raise permanent(UsageError(f"two runs of the agent {self.name!r} have the run_id {ctx.run_id!r} at once"))
        run.active, token = True, _agent_run.set(run)
        try:
            with durable.replay_scope():
                return await super().wrap_run(ctx, handler=handler)
        except Exception as error:
            spend_no_attempt_if_hopeless(error)  # a replay gets the same responses, and would end the same way
            raise
        finally:
            run.active = False
            _agent_run.reset(token)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        if self.in_durable_context and ctx.tool_manager is not None and tool_def.durable is not False:
            refuse_unguarded(ctx.tool_manager.toolset)
        token = tool_call_id.set(call.tool_call_id)
        try:
            return await super().wrap_tool_execute(ctx, call=call, tool_def=tool_def, args=args, handler=handler)
        finally:
            tool_call_id.reset(token)


def _is_blocking_handler() -> bool:
    """A plain `def` handler has no steps."""
    return (run := running.get()) is not None and run.handler.mode != "loop"


def _emitting(tokens: Stream[Any], handler: EventStreamHandler[Any] | None) -> EventStreamHandler[Any]:
    """An event handler that emits the text, and passes each event on to the user's."""

    async def emit_each(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
        async for event in events:
            match event:
                case (
                    PartStartEvent(part=TextPart(content=text))
                    | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                ):
                    if text and run_summary() is not None:
                        current_step().emit(tokens, text)
            yield event

    async def handle(ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
        emitted = emit_each(events)
        if handler is not None:
            await handler(ctx, emitted)
        async for _ in emitted:  # whatever the user's handler has left
            pass

    return handle
