"""Where the serializer's texts lie in a step's stored result, which for some kinds of step holds several or none."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Protocol

_WAITS = ("event", "any_event", "receive")
_ONE_VALUE = ("step", "transaction", "poll", "defaults", *_WAITS)
_CHILDREN = ("call", "map", "children")
# The records of undoing that have a value: see _run/unwind/records.py.
_OUTCOME_RECORDS = ("bikesched:unwind:function-outcome:", "bikesched:unwind:fallback-outcome:")
_RETURNED = "bikesched:unwind:returned"


class Visitor(Protocol):
    """Each method returns what is to be stored in place of its argument."""

    def value(self, text: str) -> str: ...
    def reason(self, text: str) -> str: ...
    def error(self, error: Mapping[str, str]) -> Mapping[str, str]: ...


def visit_step_result(kind: str, name: str, state: str, result: str, visitor: Visitor) -> str:
    """Returns `result` itself if the visitor has changed nothing."""
    if kind in _WAITS and state == "due":  # an event and its payload, which a retry by hand has set aside
        event, payload = stored = json.loads(result)
        visited: object = [event, payload and visitor.value(payload)]
    elif kind in _ONE_VALUE or name.startswith(_OUTCOME_RECORDS):
        return visitor.value(result)
    elif kind in _CHILDREN:  # see bikesched_settle_children
        stored = json.loads(result)
        visited = [_visit_child(outcome, visitor) for outcome in stored]
    elif name == _RETURNED:
        stored = json.loads(result)
        visited = {**stored, "result": stored["result"] and visitor.value(stored["result"])}
    else:
        return result
    return result if visited == stored else json.dumps(visited, ensure_ascii=False)


def _visit_child(outcome: list[object], visitor: Visitor) -> list[object]:
    match outcome:
        case [position, str(result)]:
            return [position, visitor.value(result)]
        case [position, job_id, state, dict() | None as error, str() | None as reason]:
            return [position, job_id, state, error and visitor.error(error), reason and visitor.reason(reason)]
    return outcome
