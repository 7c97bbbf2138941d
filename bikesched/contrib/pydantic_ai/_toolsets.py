"""Refusing the tools that pydantic-ai cannot record, whose effects every replay would repeat."""

from __future__ import annotations

from typing import Any

from pydantic_ai import AbstractToolset, RunContext, ToolsetTool, WrapperToolset

from bikesched import UsageError
from bikesched._run.context import stepping
from bikesched._run.outcome import permanent


class _Unrecorded(WrapperToolset[Any]):
    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if stepping.get() is None and tool.tool_def.durable is not False:
            raise permanent(
                UsageError(
                    f"the tool {name!r} of {self.wrapped.label} cannot be recorded, and would run on every replay. "
                    "Give the agent DynamicToolset(lambda ctx: toolset, id=...) in place of that toolset"
                )
            )
        return await super().call_tool(name, tool_args, ctx, tool)


def refusing_if_unrecorded(leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
    """Takes a toolset that has tools of its own. Those of pydantic-ai's classes are recorded, or run no user's code."""
    kinds = (kind for kind in type(leaf).__mro__ if kind is not AbstractToolset and issubclass(kind, AbstractToolset))
    return leaf if any(kind.__module__.startswith("pydantic_ai.") for kind in kinds) else _Unrecorded(leaf)
