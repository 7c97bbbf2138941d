"""What a run needs from the node that it runs on."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import anyio

from bikesched._model.new_jobs import JobBuilder
from bikesched._model.observations import Observers
from bikesched._store.database import Database
from bikesched._store.steps import StepStore

if TYPE_CHECKING:
    from bikesched._run.registry import FailureHandler, Handler

Middleware = Callable[[Any, Callable[[], Awaitable[object]]], Awaitable[object]]


@dataclass(slots=True)
class NodeContext:
    node_name: str
    node_timeout: float
    database: Database
    steps: StepStore
    builder: JobBuilder
    handlers: Mapping[str, Handler]
    failure_handlers: Mapping[str | None, FailureHandler]
    middleware: Sequence[Middleware]
    observers: Observers
    resources: object = None
    stopping: bool = False
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)  # each handler gets a copy
    # Slots already bound the threads. anyio's default limiter is the web framework's, and must not be used up.
    threads: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(math.inf))

    def failure_handler(self, name: str) -> FailureHandler | None:
        return self.failure_handlers.get(name) or self.failure_handlers.get(None)
