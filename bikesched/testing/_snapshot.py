"""Remembering arguments as they were, to tell how later ones differ."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from uuid import UUID

from pydantic import BaseModel

_VALUES = (str, bytes, Number, date, time, timedelta, UUID, Enum, PurePath, frozenset, set)


class Snapshot:
    """Data is compared by content. Any other object, such as a client that each run makes anew, only by its type.
    The very same object always matches, because the step itself changes a mock that records its calls."""

    def __init__(self, value: object, ancestors: frozenset[int] = frozenset()) -> None:
        self._original = value
        self._shown = _show(value)
        self._copy = frozenset(value) if isinstance(value, set) else value
        self._parts: dict[str, Snapshot] | None = None
        if id(value) not in ancestors:
            self._parts = {label: Snapshot(part, ancestors | {id(value)}) for label, part in _parts(value).items()}

    def difference(self, value: object, path: str) -> str | None:
        if value is self._original or self._parts is None:
            return None
        shown = _show(value)
        if shown != self._shown and not (isinstance(value, _VALUES) and value == self._copy):
            return f"{path} was {self._shown:.200}, and is now {shown:.200}"
        parts = _parts(value)
        if odd := parts.keys() ^ self._parts.keys():
            return f"{path}{min(odd)} is {'new' if min(odd) in parts else 'gone'}"
        differences = (self._parts[label].difference(part, path + label) for label, part in parts.items())
        return next(filter(None, differences), None)


def _show(value: object) -> str:
    return repr(value) if value is None or isinstance(value, _VALUES) else f"a {type(value).__name__}"


def _parts(value: object) -> dict[str, object]:
    if isinstance(value, BaseModel):
        return {f".{name}": part for name, part in value}
    if is_dataclass(value) and not isinstance(value, type):
        return {f".{field.name}": getattr(value, field.name, None) for field in fields(value) if field.compare}
    if isinstance(value, Mapping):
        return {f"[{key!r}]": part for key, part in value.items()}
    if isinstance(value, list | tuple):
        return {f"[{n}]": part for n, part in enumerate(value)}
    return {}
