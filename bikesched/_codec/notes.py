"""What a value knows and its JSON does not.

- The `ZoneInfo` of a datetime or a time. By its offset alone, "a day later" is wrong across a clock change.
- Which fields of a model were never set. Without that, `exclude_unset` would turn a patch into an overwrite.

A value that has either, and no other, is stored as `{"$notes":...,"value":...}`. The notes have the shape of the
value: a zone's name stands for a datetime, and an object for a container, with a model's unset fields under `""`.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable
from datetime import datetime, time
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic_core import to_json

from bikesched._codec.differences import JSON_SCALARS, layout_of

KEY = "$notes"
MARK = f'{{"{KEY}":'
_SEPARATOR = ',"value":'
_UNSET = ""
_CLOCKS = (datetime, time)
_WITHOUT_NOTES = [form for kind in (str, int, float, bool) for form in (kind, kind | None)]

_decoder = json.JSONDecoder()


def wrap(text: str, value: object) -> str:
    """The JSON of `value`, with its notes if it has any."""
    notes = _notes_on(value)
    return f"{MARK}{to_json(notes).decode()}{_SEPARATOR}{text}}}" if notes else text


def unwrap(text: str) -> tuple[str, object]:
    """The plain JSON in a stored text, and its notes or None."""
    if not text.startswith(MARK):
        return text, None
    notes, end = _decoder.raw_decode(text, len(MARK))
    return text[end + len(_SEPARATOR) : -1], notes


def _notes_on(value: Any) -> object:
    if isinstance(value, _CLOCKS):
        zone = value.tzinfo
        return zone.key if isinstance(zone, ZoneInfo) and zone.key != "UTC" else None
    notes: dict[str, object] = {}
    for step, part in _parts(value):
        if type(part) not in JSON_SCALARS and (note := _notes_on(part)):
            notes[str(step)] = note
    given = getattr(value, "__pydantic_fields_set__", None)
    if given is not None and (unset := type(value).__pydantic_fields__.keys() - given):
        notes[_UNSET] = sorted(unset)
    return notes


def restored(value: Any, notes: object) -> Any:
    """A freshly loaded value as its notes describe it. Those that do not fit its type are passed over."""
    if isinstance(notes, str) and isinstance(value, _CLOCKS):
        return _in_zone(value, notes)
    if not isinstance(notes, dict):
        return value
    if _UNSET in notes and hasattr(value, "__pydantic_fields_set__"):
        value.__pydantic_fields_set__.difference_update(notes.pop(_UNSET))
    return _with_parts_restored(value, notes) if notes else value


def _with_parts_restored(value: Any, notes: dict[str, object]) -> Any:
    before = dict(_parts(value))
    parts = {step: restored(part, notes[str(step)]) if str(step) in notes else part for step, part in before.items()}
    if isinstance(value, dict):
        value.update(zip(list(value), parts.values(), strict=True))
    elif isinstance(value, tuple):
        return tuple.__new__(type(value), parts.values())
    elif isinstance(value, list | deque):
        value.clear()
        value.extend(parts.values())
    else:
        for name, part in parts.items():
            if part is not before[name]:
                object.__setattr__(value, str(name), part)
    return value


def _parts(value: Any) -> Iterable[tuple[str | int, Any]]:
    """By field name or string key, else by position."""
    kind: type = type(value)
    if (names := _field_names(kind)) is not None:
        return [(name, getattr(value, name, None)) for name in names] if names else ()
    if isinstance(value, dict):
        return [(key if type(key) is str else index, value[key]) for index, key in enumerate(value)]
    return enumerate(value) if isinstance(value, list | tuple | deque) else ()


@lru_cache(maxsize=4096)
def _field_names(kind: type) -> list[str] | None:
    """The fields of a model or a dataclass that may lead to a note. None for any other class."""
    layout, described = layout_of(kind), getattr(kind, "__pydantic_fields__", {})
    scalars = {name for name, field in described.items() if field.annotation in _WITHOUT_NOTES}
    return [name for name in layout.fields if name not in scalars] if layout else None


def _in_zone(moment: datetime | time, name: str) -> datetime | time:
    try:
        zone = ZoneInfo(name)
    except ZoneInfoNotFoundError:  # this machine's zone data is older: the instant and the offset are still right
        return moment
    # Converting alone would move a time in a skipped hour to another reading of the clock.
    same_reading = moment.replace(tzinfo=zone)
    if isinstance(moment, time) or moment.utcoffset() in (None, same_reading.utcoffset()):
        return same_reading
    return moment.astimezone(zone)
