"""Refusing the tools that pydantic-ai does not record, whose effects every replay would repeat."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic_ai import AbstractToolset, ExternalToolset, RunContext, ToolsetTool, WrapperToolset
from pydantic_ai._output import OutputToolset
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.durable_exec import BaseDurabilityCapability

from bikesched import UsageError
from bikesched._run.context import stepping
from bikesched._run.outcome import permanent

Toolset = AbstractToolset[Any]

FOR_AGENTS_OWN = "Give the agent DynamicToolset(lambda ctx: toolset, id=...) in place of that toolset"
FOR_ADDED = (
    "A capability adds it in get_wrapper_toolset. Make it a function, MCP or dynamic toolset with an id of its own, "
    "and return it from get_toolset if the capability is outermost. A tool that is safe to repeat takes durable=False"
)


@dataclass
class _Refusing(WrapperToolset[Any]):
    remedy: str

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if stepping.get() is None and tool.tool_def.durable is not False:
            problem = f"the tool {name!r} of {self.wrapped.label} cannot be recorded, and would run on every replay"
            raise permanent(UsageError(f"{problem}. {self.remedy}"))
        return await super().call_tool(name, tool_args, ctx, tool)

    def visit_and_replace(self, visitor: Callable[[Toolset], Toolset]) -> Toolset:
        """Hides its toolset from further visitors, as pydantic-ai's recording wrappers do."""
        return self


class AddedToolsetGuard(AbstractCapability[Any]):
    """Goes around all other capabilities, because only there can it see every toolset that they add."""

    def __init__(self, durability: BaseDurabilityCapability[Any]) -> None:
        self._durability = durability

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    def get_wrapper_toolset(self, toolset: Toolset) -> Toolset | None:
        return refusing_unrecorded(toolset, FOR_ADDED) if self._durability.in_durable_context else None


def refusing_unrecorded(toolset: Toolset, remedy: str) -> Toolset:
    return toolset.visit_and_replace(lambda leaf: _Refusing(leaf, remedy) if _runs_tools(leaf) else leaf)


def refuse_unguarded(toolset: Toolset) -> None:
    """For a durability that is inside another capability, where no `AddedToolsetGuard` can go with it."""

    def refuse(leaf: Toolset) -> Toolset:
        if _runs_tools(leaf):
            raise permanent(
                UsageError(
                    f"the tools of {leaf.label}, which a capability adds, would run on every replay. "
                    "Put BikeschedDurability directly in the agent's capabilities, and not inside another capability"
                )
            )
        return leaf

    toolset.visit_and_replace(refuse)


def _runs_tools(leaf: Toolset) -> bool:
    """External tools run elsewhere, and output functions are handler code."""
    return not isinstance(leaf, ExternalToolset | OutputToolset)
