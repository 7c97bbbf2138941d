"""Keeps a datetime's `ZoneInfo`. JSON holds only its offset, by which "a day later" is wrong across a clock change.

A value that holds such datetimes, and no other, is stored as `{"$zones":[[path,zone],...],"value":...}`.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from bikesched._model.differences import JSON_SCALARS, layout_of

MARK = '{"$zones":'
_SEPARATOR = ',"value":'

Path = tuple[str | int, ...]  # field names and string keys, else positions
Zones = list[tuple[Path, str]]


def wrap(text: str, zones: Zones) -> str:
    return f"{MARK}{json.dumps(zones, separators=(',', ':'))}{_SEPARATOR}{text}}}"


def unwrap(text: str) -> tuple[str, Zones]:
    """Undo `wrap`, for a text that starts with `MARK`."""
    zones, end = json.JSONDecoder().raw_decode(text, len(MARK))
    return text[end + len(_SEPARATOR) : -1], [(tuple(path), zone) for path, zone in zones]


def has_datetimes(schema: object) -> bool:
    """Whether a pydantic core schema mentions one. Values of other types need not be searched."""
    if isinstance(schema, dict):
        return schema.get("type") == "datetime" or any(map(has_datetimes, schema.values()))
    return isinstance(schema, list | tuple) and any(map(has_datetimes, schema))


def zones_in(value: Any, path: Path = ()) -> Zones:
    """Where `value` holds a datetime in a named zone."""
    if isinstance(value, datetime):
        zone = value.tzinfo
        return [(path, zone.key)] if isinstance(zone, ZoneInfo) and zone.key and zone.key != "UTC" else []
    found: Zones = []
    for step, part in _parts(value):
        if type(part) not in JSON_SCALARS:
            found += zones_in(part, (*path, step))
    return found


def with_zones(value: Any, zones: dict[Path, str], path: Path = ()) -> Any:
    """Give a freshly loaded value its zones back. A path that its type does not have is passed over."""
    if isinstance(value, datetime):
        return _in_zone(value, zones[path]) if path in zones and value.tzinfo else value
    parts = {step: with_zones(part, zones, (*path, step)) for step, part in _parts(value)}
    if isinstance(value, dict):
        value.update(zip(list(value), parts.values(), strict=True))
    elif isinstance(value, tuple):
        return tuple.__new__(type(value), parts.values())
    elif isinstance(value, list | deque):
        value.clear()
        value.extend(parts.values())
    else:
        for name, part in parts.items():
            if part is not getattr(value, str(name), None):
                object.__setattr__(value, str(name), part)
    return value


def _parts(value: Any) -> Iterable[tuple[str | int, Any]]:
    kind: type = type(value)
    if names := _field_names(kind):
        return [(name, getattr(value, name, None)) for name in names]
    if isinstance(value, dict):
        return [(key if isinstance(key, str) else index, value[key]) for index, key in enumerate(value)]
    return enumerate(value) if isinstance(value, list | tuple | deque) else ()


@lru_cache(maxsize=4096)
def _field_names(kind: type) -> list[str]:
    """The fields of a model or a dataclass that may lead to a datetime."""
    layout, described = layout_of(kind), getattr(kind, "__pydantic_fields__", {})
    scalars = {name for name, field in described.items() if field.annotation in (str, int, float, bool)}
    return [name for name in layout.fields if name not in scalars] if layout else []


def _in_zone(moment: datetime, name: str) -> datetime:
    try:
        zone = ZoneInfo(name)
    except ZoneInfoNotFoundError:  # this machine's zone data is older: the instant and the offset are still right
        return moment
    # Converting alone would move a time in a skipped hour to another reading of the clock.
    same_reading = moment.replace(tzinfo=zone)
    return same_reading if same_reading.utcoffset() == moment.utcoffset() else moment.astimezone(zone)
