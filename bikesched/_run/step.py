"""One step of a job, and the names that steps may have."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Literal

from bikesched._base.arguments import name_of
from bikesched._base.errors import ErrorInfo, InvalidArgument
from bikesched._model.info import StepKind, StepState
from bikesched._store.steps import StoredStep

RESERVED = "bikesched:"
UNWINDING = RESERVED + "unwind:"  # a manual retry forgets the steps that start with this
UNDO = UNWINDING + "undo:"

Call = Literal["function", "fallback"]  # which of a step's two callables


@dataclass(slots=True)
class Step:
    """What the run knows of a step. It is `new` until its first write."""

    name: str
    kind: StepKind
    state: StepState | Literal["new"] = "new"
    revision: int = 0
    sequence: int = 0
    attempts: int = 0
    generation: int = 0
    result: str | None = None
    error: str | None = None
    label: str | None = None
    overdue: bool | None = None
    compensable: bool | None = None
    child_count: int | None = None
    order: int | None = None  # its number in the completion order
    unknown_calls: tuple[Call, ...] = ()  # those that may have had an effect of which no result is recorded
    delivered: bool = False  # this run has given the outcome of the step's function to the handler

    @classmethod
    def stored(cls, row: StoredStep) -> Step:
        return cls(
            name=row["name"],
            kind=row["kind"],
            state=row["state"],
            revision=row["revision"],
            sequence=row["sequence"],
            attempts=row["attempts"],
            generation=row["generation"],
            result=row["result"],
            error=row["error"],
            label=row["label"],
            overdue=row["overdue"],
            compensable=row["compensable"],
            child_count=row["child_count"],
            order=row["wave"],
            unknown_calls=tuple(json.loads(row["unknown_calls"])) if row["unknown_calls"] else (),
        )

    @property
    def settled(self) -> bool:
        return self.state in ("succeeded", "failed", "timed_out")

    @property
    def error_info(self) -> ErrorInfo:
        assert self.error is not None
        return ErrorInfo(**json.loads(self.error))


def step_name(name: object) -> str:
    name = name_of(name, "a step's name")
    if name.startswith(RESERVED):
        raise InvalidArgument(f"a step's name must not start with {RESERVED!r}, which is kept for bikesched's own")
    return name
