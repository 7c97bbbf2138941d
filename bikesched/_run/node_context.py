"""What a run needs from the node that it runs on."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from bikesched._base.retries import Retries
from bikesched._model.new_jobs import JobBuilder
from bikesched._model.observations import Observers
from bikesched._model.tallies import Tallies
from bikesched._run.execution import Executor
from bikesched._run.handler import FailureHandler, Handler
from bikesched._run.receivers import Receivers
from bikesched._store.database import Database
from bikesched._store.limit_reserves import Reserves
from bikesched._store.steps import StepStore

Middleware = Callable[[Any, Callable[[], Awaitable[object]]], Awaitable[object]]


@dataclass(slots=True)
class NodeContext:
    id: UUID
    node_name: str
    node_timeout: float
    database: Database
    steps: StepStore
    builder: JobBuilder
    handlers: Mapping[str, Handler]
    failure_handlers: Mapping[str | None, FailureHandler]
    middleware: Sequence[Middleware]
    observers: Observers
    executor: Executor
    limits: Reserves
    resources: object = None
    stopping: bool = False
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)  # each handler gets a copy
    tallies: Tallies = field(default_factory=Tallies)
    receivers: Receivers = field(default_factory=Receivers)
    setbacks: dict[UUID, tuple[Retries, asyncio.TimerHandle]] = field(default_factory=dict)  # see unwind/setbacks.py
    # Which job waits for which, and since when. Any thread writes it, so copy it before reading.
    handle_waits: dict[object, tuple[UUID, UUID, float]] = field(default_factory=dict)

    def failure_handler(self, name: str) -> FailureHandler | None:
        return self.failure_handlers.get(name) or self.failure_handlers.get(None)
