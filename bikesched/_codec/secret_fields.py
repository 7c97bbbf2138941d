"""Writing the values of pydantic's secrets, for a serializer that encrypts. pydantic itself writes asterisks."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from bikesched._codec.structure import SECRETS

MASK = "**********"


def writes_secret(schema: Mapping[str, Any]) -> bool:
    """Whether this part of a core schema is the function by which pydantic masks a secret."""
    return getattr(schema.get("function"), "__name__", None) in ("_serialize_secret", "_serialize_secret_field")


def with_secrets(jsonable: Any, objects: Any, masked: bool) -> Any:
    """Takes one value as pydantic dumps it for JSON and for Python. Only the latter still has the secrets."""
    if isinstance(objects, SECRETS):
        return MASK if masked else to_jsonable_python(objects.get_secret_value())
    if isinstance(jsonable, dict) and isinstance(objects, Mapping) and len(jsonable) == len(objects):
        pairs = zip(jsonable.items(), objects.values(), strict=True)
        return {key: with_secrets(part, same, masked) for (key, part), same in pairs}
    is_collection = isinstance(objects, list | tuple | deque | set | frozenset)
    if isinstance(jsonable, list) and is_collection and len(jsonable) == len(objects):
        return [with_secrets(part, same, masked) for part, same in zip(jsonable, objects, strict=True)]
    return jsonable
