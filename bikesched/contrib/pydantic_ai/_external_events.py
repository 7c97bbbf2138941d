"""Waiting for an approval or another answer, with the job released. The resume token is an event's key."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, cast, overload
from uuid import UUID

from pydantic import JsonValue
from pydantic_ai import DeferredToolResults, ToolReturn
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_core import PydanticSerializationError, to_jsonable_python

from bikesched import Bikesched, Blocking, SerializationError, TypedEvent, WaitTimeout, current_job
from bikesched._base.arguments import key_of, wrong_type
from bikesched._run.outcome import permanent
from bikesched.contrib.pydantic_ai._names import AgentRun, label
from bikesched.contrib.pydantic_ai._steps import tool_call_id


@dataclass(frozen=True)
class Answer:
    payload: Any = None
    failure: str | None = None


ANSWER = TypedEvent("pydantic-ai-answer", Answer)


class Waiter(ExternalEventWaiter):
    def __init__(self, run: Callable[[], AgentRun]) -> None:
        self._run = run

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        job, step = current_job(), self._run().next_name(label("wait", name, tool_call_id.get()))
        token = await job.step(f"{step}:token", _new_token)  # recorded first, so that a repeated `ask` gets the same
        payload: JsonValue = await job.step(f"{step}:ask", ask, token, returns=Any)
        if payload is not None:
            return payload
        try:
            answer = await job.wait_for_event(step, ANSWER, token, timeout=timeout)
        except WaitTimeout as expiry:
            raise permanent(ExternalEventError(f"there was no answer within {timeout}")) from expiry
        if answer.failure is not None:
            raise permanent(ExternalEventError(answer.failure))
        return cast(JsonValue, answer.payload)


async def _new_token() -> str:
    return secrets.token_hex(16)


@overload
def resolve_external_event(bikesched: Bikesched, token: str, payload: object, **options: Any) -> Awaitable[UUID]: ...
@overload
def resolve_external_event(bikesched: Blocking, token: str, payload: object, **options: Any) -> UUID: ...
def resolve_external_event(bikesched: Any, token: str, payload: object, **options: Any) -> Any:
    """Answer the wait that handed out this resume token, from any process. Only the first answer counts.

    Await it, unless you pass `bikesched.sync`. It takes the options of `publish`, and returns the event's id.

    Args:
        payload: `DeferredToolResults` for a `HandleDeferredToolCalls` handler, and otherwise anything with a JSON form.
    """
    try:
        plain = to_jsonable_python(_unambiguous(payload) if isinstance(payload, DeferredToolResults) else payload)
    except PydanticSerializationError:
        raise SerializationError("payload has no JSON form") from None
    return _publish(bikesched, token, Answer(plain), options)


@overload
def fail_external_event(bikesched: Bikesched, token: str, reason: str, **options: Any) -> Awaitable[UUID]: ...
@overload
def fail_external_event(bikesched: Blocking, token: str, reason: str, **options: Any) -> UUID: ...
def fail_external_event(bikesched: Any, token: str, reason: str, **options: Any) -> Any:
    """End that wait with no answer, as its timeout would. Pending tool calls are denied, and the model is told why."""
    if not isinstance(reason, str):
        raise wrong_type("reason", "a str", reason)
    return _publish(bikesched, token, Answer(failure=reason), options)


def _publish(bikesched: Any, token: str, answer: Answer, options: dict[str, Any]) -> Any:
    return bikesched.publish(ANSWER, key_of(token, "token"), answer, **{"idempotency_key": "answer", **options})


def _unambiguous(results: DeferredToolResults) -> DeferredToolResults:
    """As JSON, a tool's plain result that has a key such as "kind" could be read as one of pydantic-ai's own types."""
    calls = {
        call: value if type(value).__module__.startswith("pydantic_ai.") else ToolReturn(value)
        for call, value in results.calls.items()
    }
    return replace(results, calls=calls)
