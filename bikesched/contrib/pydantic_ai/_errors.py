"""What an exception in an agent's step means, and how pydantic-ai gets it back after the step and on every replay."""

from __future__ import annotations

import json
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai.durable_exec import is_non_retryable
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError, ModelRequestTimeout
from pydantic_core import to_json, to_jsonable_python

from bikesched import StepFailed
from bikesched._run.outcome import permanent

# These steer the agent, and are not failures. Each is listed with the arguments that rebuild it.
_CONTROL_FLOW: dict[type[Exception], tuple[str, ...]] = {
    exceptions.ModelRetry: ("message",),
    exceptions.ToolFailed: ("message",),
    exceptions.ApprovalRequired: ("metadata",),
    exceptions.CallDeferred: ("metadata", "kind"),
}

_NOTE = "Model error: "
_MAX_BODY = 2_000  # a longer note would be cut when it is stored
_DETAILS = ("provider_error_code", "provider_error_type", "retry_after", "in_stream", "phase")
_PASSING_STATUSES = (408, 409, 425, 429)


def control_flow_result(error: Exception) -> dict[str, Any] | None:
    """The result to record for such an exception. pydantic-ai does this for tools, but not for a capability's hooks."""
    for kind, names in _CONTROL_FLOW.items():
        if isinstance(error, kind):
            arguments = {name: getattr(error, name) for name in names}
            return {"bikesched_raised": [kind.__name__, to_jsonable_python(arguments)]}
    return None


def raise_control_flow(result: object) -> None:
    match result:
        case {"bikesched_raised": [str(kind), dict(arguments)]}:
            raise getattr(exceptions, kind)(**arguments)


def is_hopeless(error: BaseException) -> bool:
    """Whether the same call would fail in the same way, as with a wrong key or a prompt that is too long."""
    if isinstance(error, exceptions.FallbackExceptionGroup):
        return all(map(is_hopeless, error.exceptions))
    if type(error) is ModelHTTPError:
        return 400 <= error.status_code < 500 and error.status_code not in _PASSING_STATUSES
    refusals = exceptions.ModelRequestRejectedError, exceptions.ModelQuotaExceededError
    return isinstance(error, refusals) or is_non_retryable(error)


def spend_no_attempt_if_hopeless(error: BaseException) -> None:
    if is_hopeless(error):
        for each in error.exceptions if isinstance(error, ExceptionGroup) else [error]:
            permanent(each)


def note_model_error(error: ModelAPIError) -> None:
    """A failed step keeps only text, so write the error's fields into the last line of its traceback."""
    public = (kind.__name__ for kind in type(error).__mro__ if not kind.__name__.startswith("_"))
    fields = {
        name: getattr(error, name, None) for name in ("model_name", "status_code", "timeout", "feature", *_DETAILS)
    }
    fields["type"] = next(name for name in public if _model_error_class(name))
    if len(body := to_json(error.body, fallback=str, bytes_mode="base64", ensure_ascii=True)) <= _MAX_BODY:
        fields["body"] = json.loads(body)
    error.add_note(_NOTE + json.dumps({name: value for name, value in fields.items() if value is not None}))


def noted_model_error(failure: StepFailed) -> ModelAPIError | None:
    """The model's error that failed the step. `ModelFallback` and the hooks for model errors go by its class."""
    last_line = failure.error.traceback.rstrip().rpartition("\n")[2]
    if not last_line.startswith(_NOTE):
        return None
    try:
        error = _rebuilt(json.loads(last_line.removeprefix(_NOTE)), failure.error.message)
    except (ValueError, TypeError, KeyError):  # it was cut, or another release of pydantic-ai wrote it
        return None
    return permanent(error)  # every replay raises it again


def _rebuilt(fields: dict[str, Any], message: str) -> ModelAPIError:
    kind: Any = _model_error_class(fields["type"])
    model_name, body = fields["model_name"], fields.get("body")
    error: ModelAPIError
    if status := fields.get("status_code"):
        category = None if kind is ModelHTTPError else kind
        error = ModelHTTPError.for_category(category, status_code=status, model_name=model_name, body=body)
    elif "feature" in fields:
        error = exceptions.ModelFeatureUnsupportedError(model_name, fields["feature"], message)
    elif kind is ModelRequestTimeout:
        error = ModelRequestTimeout(model_name, fields["timeout"])
    else:
        error = kind(model_name, message, body=body)
    error.message, error.args = message, (message,)
    vars(error).update({name: fields[name] for name in _DETAILS if name in fields})
    return error


def _model_error_class(name: str) -> type[ModelAPIError] | None:
    kind = getattr(exceptions, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, ModelAPIError) else None
