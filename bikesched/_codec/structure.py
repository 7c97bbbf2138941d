"""How a value is taken apart: the fields of a model or a dataclass, and the items of a dict or a sequence."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin
from uuid import UUID

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

JSON_SCALARS = frozenset({str, int, float, bool, NoneType})
SCALARS = JSON_SCALARS | {bytes, Decimal, UUID, datetime, date, time, timedelta}
SEQUENCES = (list, tuple, deque)
SECRETS = (SecretStr, SecretBytes, Secret)

_SIMPLE_SCALARS = tuple(SCALARS - {datetime, time})


class Layout(NamedTuple):
    """The fields of a model or a dataclass."""

    fields: dict[str, bool]  # for each, whether `==` is enough to compare it
    non_scalar_fields: list[str]  # those in which there may be a time with a zone, a set or a model
    is_model: bool
    flat: bool  # a model for which comparing `__dict__` compares everything


def _find_layout(kind: type) -> Layout | None:
    """None for a class that is neither a model nor a dataclass."""
    if issubclass(kind, BaseModel):
        fields = {name: _compares_by_equality(field.annotation) for name, field in kind.model_fields.items()}
        hidden = kind.__private_attributes__ or kind.model_config.get("extra") == "allow"
        is_model, flat = True, all(fields.values()) and not hidden
    elif dataclasses.is_dataclass(kind):
        fields = {field.name: _compares_by_equality(field.type) for field in dataclasses.fields(kind)}
        is_model = flat = False
    else:
        return None
    validated = getattr(kind, "__pydantic_fields__", {})
    scalars = {name for name, field in validated.items() if _holds_only_scalars(field.annotation)}
    return Layout(fields, [name for name in fields if name not in scalars], is_model, flat)


layout_of: Callable[[type], Layout | None] = lru_cache(maxsize=4096)(_find_layout)


def parts_of(value: Any, skip_scalar_fields: bool = False) -> Iterable[tuple[Any, Any]]:
    """Each direct part of `value`, with its field name, key or index. Empty for a value that has no parts."""
    kind: type = type(value)
    if kind is not dict and (layout := layout_of(kind)):
        names = layout.non_scalar_fields if skip_scalar_fields else layout.fields
        return [(name, getattr(value, name, None)) for name in names] if names else ()
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, SEQUENCES) else ()


def with_parts(value: Any, replaced: dict[Any, Any]) -> Any:
    """`value` with the parts that have these keys of `parts_of` replaced: in place, unless it is a tuple."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (replaced.get(index, part) for index, part in enumerate(value)))
    for key, part in replaced.items():
        if layout_of(type(value)):
            object.__setattr__(value, key, part)  # it may be frozen
        else:
            value[key] = part
    return value


def is_array_scalar(value: object) -> bool:
    """Whether it is a number or a truth value of numpy or a like library, whose `item()` gives Python's own."""
    return getattr(value, "shape", None) == () and hasattr(value, "item")


def _holds_only_scalars(annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (list, dict, tuple, Union, UnionType):
        return bool(arguments) and all(argument is ... or _holds_only_scalars(argument) for argument in arguments)
    return annotation in _SIMPLE_SCALARS


def _compares_by_equality(annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (list, dict, tuple, set, frozenset, Union, UnionType):
        return bool(arguments) and all(argument is ... or _compares_by_equality(argument) for argument in arguments)
    return origin is Literal or (
        isinstance(annotation, type) and (annotation in SCALARS or issubclass(annotation, Enum))
    )
