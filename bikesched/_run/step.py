"""One step of a job, and the names that steps may have."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Literal

from bikesched._base.arguments import name_of
from bikesched._base.errors import ErrorInfo, InvalidArgument
from bikesched._model.info import StepKind, StepState
from bikesched._store.steps import StoredStep

RESERVED = "bikesched:"
UNWINDING = RESERVED + "unwind:"  # a manual retry forgets the steps that start with this
UNDO = UNWINDING + "undo:"

Call = Literal["function", "fallback"]  # which of a step's two callables

# The columns that hold the first fields of `Step`, in their order.
_stored_fields = itemgetter(
    "name", "kind", "state", "revision", "sequence", "attempts", "generation", "result", "error", "label", "overdue",
    "compensable", "child_count", "wave", "own_fallback_key",
)  # fmt: skip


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
    own_fallback_key: bool | None = None  # None until its fallback begins, and then fixed through deploys
    unknown_calls: tuple[Call, ...] = ()  # those that may have had an effect of which no result is recorded
    before_delivery: Callable[[Step], None] | None = None  # called just before the handler gets the outcome

    @classmethod
    def stored(cls, row: StoredStep) -> Step:
        step = cls(*_stored_fields(row))
        if row["unknown_calls"]:
            step.unknown_calls = tuple(json.loads(row["unknown_calls"]))
        return step

    @property
    def settled(self) -> bool:
        return self.state in ("succeeded", "failed", "timed_out")

    def key_generation(self, call: Call) -> int:
        """The generation from which that call's idempotency key is made."""
        return -1 - self.generation if call == "fallback" and self.own_fallback_key else self.generation

    @property
    def error_info(self) -> ErrorInfo:
        assert self.error is not None
        return ErrorInfo(**json.loads(self.error))


def step_name(name: object) -> str:
    return _checked_once(name) if type(name) is str else _checked(name)


def _checked(name: object) -> str:
    name = name_of(name, "a step's name")
    if name.startswith(RESERVED):
        raise InvalidArgument(f"a step's name must not start with {RESERVED!r}, which is kept for bikesched's own")
    return name


_checked_once = lru_cache(maxsize=1024)(_checked)  # every job of a name calls the same steps
