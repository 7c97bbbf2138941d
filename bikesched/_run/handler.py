"""A declared handler, as a node and its runs use it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bikesched._base.errors import ErrorInfo
from bikesched._model.limits import Limits
from bikesched._model.recurring import Timing
from bikesched._model.typed import TypedJob
from bikesched._run.execution import Mode

FailureHandler = Callable[[Any, ErrorInfo], Any]


@dataclass(frozen=True, slots=True)
class Handler:
    job: TypedJob[Any, Any]
    fn: Callable[[Any], Any]
    payload_type: object
    result_type: object
    limits: Limits
    timing: Timing | None = None  # of its recurrence
    payload: object = None  # of each occurrence
    mode: Mode = "loop"
