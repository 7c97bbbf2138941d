"""The envelope around stored JSON, with hints that restore what JSON alone would lose.

- The `ZoneInfo` of a datetime or a time. By its offset alone, "a day later" is wrong across a clock change.
- Which fields of a model were never set. Without that, `exclude_unset` would turn a patch into an overwrite.

Only a value that has one of these is wrapped, as `{"$notes":<hints>,"value":<JSON>}`. The hints have the shape of the
value: a zone's name for a datetime, and an object for a container, with a model's unset fields under `""`.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from datetime import datetime, time
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic_core import to_json

from bikesched._codec.structure import JSON_SCALARS, parts_of, with_parts

KEY = "$notes"
MARK = f'{{"{KEY}":'
_SEPARATOR = ',"value":'
_UNSET = ""
_CLOCKS = (datetime, time)

_decoder = json.JSONDecoder()


def wrap(text: str, value: object) -> str:
    """The JSON of `value`, in an envelope if it needs hints."""
    hints = _hints_for(value)
    return f"{MARK}{to_json(hints).decode()}{_SEPARATOR}{text}}}" if hints else text


def unwrap(text: str) -> tuple[str, object]:
    """The plain JSON in a stored text, and its hints or None."""
    if not text.startswith(MARK):
        return text, None
    hints, end = _decoder.raw_decode(text, len(MARK))
    return text[end + len(_SEPARATOR) : -1], hints


def _hints_for(value: Any) -> object:
    if isinstance(value, _CLOCKS):
        zone = value.tzinfo
        return zone.key if isinstance(zone, ZoneInfo) and zone.key != "UTC" else None
    hints: dict[str, object] = {}
    for label, part in _labelled_parts(value):
        if type(part) not in JSON_SCALARS and (hint := _hints_for(part)):
            hints[str(label)] = hint
    given = getattr(value, "__pydantic_fields_set__", None)
    if given is not None and (unset := type(value).__pydantic_fields__.keys() - given):
        hints[_UNSET] = sorted(unset)
    return hints


def restored(value: Any, hints: object) -> Any:
    """Apply the hints to a freshly loaded value. Hints that do not fit its type are ignored."""
    if isinstance(hints, str) and isinstance(value, _CLOCKS):
        return _in_zone(value, hints)
    if not isinstance(hints, dict):
        return value
    if _UNSET in hints and hasattr(value, "__pydantic_fields_set__"):
        value.__pydantic_fields_set__.difference_update(hints.pop(_UNSET))
    return _with_parts_restored(value, hints) if hints else value


def _with_parts_restored(value: Any, hints: dict[str, object]) -> Any:
    keys = [key for key, _ in parts_of(value, skip_scalar_fields=True)]
    labelled = zip(keys, _labelled_parts(value), strict=True)
    return with_parts(
        value, {key: restored(part, hints[str(label)]) for key, (label, part) in labelled if str(label) in hints}
    )


def _labelled_parts(value: Any) -> Iterable[tuple[str | int, Any]]:
    """The parts that may need hints. The label is the field name or string key, or else the position."""
    parts = parts_of(value, skip_scalar_fields=True)
    if isinstance(value, dict):
        return [(key if type(key) is str else index, part) for index, (key, part) in enumerate(parts)]
    return parts


def _in_zone(moment: datetime | time, name: str) -> datetime | time:
    try:
        zone = ZoneInfo(name)
    except ZoneInfoNotFoundError:  # this machine's zone data is older: the instant and the offset are still right
        return moment
    # Converting alone would change the wall-clock time, if that lies in an hour that the zone skips.
    same_reading = moment.replace(tzinfo=zone)
    if isinstance(moment, time) or moment.utcoffset() in (None, same_reading.utcoffset()):
        return same_reading
    return moment.astimezone(zone)
