"""Runs each of pydantic-ai's durable operations as a step of the current job."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_ai import RunContext, ToolsetTool
from pydantic_ai import durable_exec as durable
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ModelAPIError

from bikesched import InvalidArgument, Retry, RetryAfter, StepFailed, current_job, current_step
from bikesched._base.arguments import wrong_type
from bikesched._model.typed import StepOptions
from bikesched._run.context import stepping
from bikesched._run.outcome import permanent
from bikesched.contrib.pydantic_ai import _errors as errors
from bikesched.contrib.pydantic_ai._names import agent_runs, label_of

METADATA_KEY = "bikesched"
BEFORE_FALLBACK = Retry(attempts=2)  # the job's own policy could keep a fallback model waiting for hours
LONGEST_RETRY_AFTER = 3600.0

tool_call_id: ContextVar[str | None] = ContextVar("bikesched.tool_call_id", default=None)


def step_options(options: object, argument: str) -> dict[str, Any]:
    """Checks the keys. `job.step` checks the values."""
    if not isinstance(options, Mapping):
        raise permanent(wrong_type(argument, 'a dict of step options, such as {"timeout": 60}', options))
    allowed = sorted(StepOptions.__optional_keys__)
    if unknown := [key for key in options if key not in allowed]:
        raise permanent(InvalidArgument(f"{argument} takes {', '.join(allowed)}, and not {unknown[0]!r}"))
    return dict(options)


@dataclass(frozen=True, slots=True)
class StepBackend(durable.DurableOperationBackend[dict[str, Any]]):
    """`records_events` is False if no handler of the user's takes the events between model requests."""

    agent: str
    model_options: dict[str, Any]
    tool_options: dict[str, Any]
    records_events: bool

    def bind(self, operation: durable.DurableOperation[Any, Any, Any]) -> durable.BoundDurableOperation[Any, Any, Any]:
        return _Step(self, operation)

    def config_for_tool(
        self, operation: durable.DurableOperation[Any, Any, Any], *, tool: object | None, tool_name: str
    ) -> dict[str, Any] | Literal[False]:
        metadata = tool.tool_def.metadata if isinstance(tool, ToolsetTool) else None
        own = (metadata or {}).get(METADATA_KEY, {})
        return self.tool_options | step_options(own, f"metadata[{METADATA_KEY!r}] of the tool {tool_name!r}")

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        return 1 if stepping.get() is None else current_step().attempt

    def options_for(self, role: durable.OperationConfigRole, ctx: RunContext[Any]) -> dict[str, Any]:
        if role != "model":
            return self.tool_options if role == "tool" else {}
        capabilities: list[object] = []
        if ctx.root_capability is not None:
            ctx.root_capability.apply(capabilities.append)
        falls_back = any(isinstance(capability, ModelFallback) for capability in capabilities)
        return {"retry": BEFORE_FALLBACK, **self.model_options} if falls_back else self.model_options


class _Step(durable.BoundDurableOperation[Any, Any, Any]):
    def __init__(self, backend: StepBackend, operation: durable.DurableOperation[Any, Any, Any]) -> None:
        self._backend = backend
        self._operation = operation

    @property
    def operation(self) -> durable.DurableOperation[Any, Any, Any]:
        return self._operation

    async def __call__(self, params: Any, *, config: Any = None) -> Any:
        backend, operation, executed = self._backend, self._operation, False
        if operation.config_role == "event" and not backend.records_events:
            return None
        if stepping.get() is not None:  # such as a model request that a tool makes: the tool's record covers it
            return await operation.handler(params)

        async def attempt() -> Any:
            nonlocal executed
            executed = True
            return await self._attempt(params, obeys_retry_after="retry" not in options)

        ctx = getattr(params, "run_context", None) or params.ctx
        label = label_of(operation.operation_id, params, ctx.tool_call_id or tool_call_id.get())
        run = agent_runs().of(backend.agent, ctx)
        name = run.next_name(label)
        if run.family is not None and name == f"{run.prefix}/model":
            agent_runs().check_first_request(backend.agent, run, params)
        options = backend.options_for(operation.config_role, ctx) if config is None else config
        try:
            result = await current_job().step(name, attempt, **options)
        except StepFailed as failure:
            if operation.config_role == "model" and (error := errors.noted_model_error(failure)):
                raise error from failure
            raise
        durable.record_durable_unit(executed=executed)
        errors.raise_control_flow(result)
        return operation.result_codec.load(result)

    async def _attempt(self, params: Any, obeys_retry_after: bool) -> Any:
        operation = self._operation
        try:
            with durable.durable_unit_scope():
                return operation.result_codec.dump(await operation.handler(params))
        except Exception as error:
            if (result := errors.control_flow_result(error)) is not None:
                return result
            errors.spend_no_attempt_if_hopeless(error)
            if operation.config_role == "model" and isinstance(error, ModelAPIError):
                errors.note_model_error(error)
                if obeys_retry_after and error.retry_after and not errors.is_hopeless(error):
                    raise RetryAfter(min(error.retry_after, LONGEST_RETRY_AFTER)) from error
            raise
