"""Durable pydantic-ai agents. In a handler, model requests and tool calls are steps, and an approval is a wait."""

from bikesched._base.errors import MissingExtra

try:
    from pydantic_ai import durable_exec as _  # noqa: F401
except ImportError:
    raise MissingExtra("bikesched.contrib.pydantic_ai", "pydantic-ai") from None

from bikesched.contrib.pydantic_ai._durability import BikeschedDurability
from bikesched.contrib.pydantic_ai._external_events import fail_external_event, resolve_external_event

__all__ = ["BikeschedDurability", "fail_external_event", "resolve_external_event"]
