"""A recurrence as canonical JSON. Reading one imports nothing and unpickles nothing."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import MemberDescriptorType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from bikesched._base.errors import SerializationError, WrongType
from bikesched._codec.structure import JSON_SCALARS
from bikesched._recurrence.rules import Cron, Daily, FixedDelay, FixedRate, Recurrence, Weekly

_BUILT_IN: dict[str, type[Recurrence]] = {kind.__name__: kind for kind in (FixedRate, FixedDelay, Daily, Weekly, Cron)}
_SCRIPTS = ("__main__", "__mp_main__")
_canonical = partial(json.dumps, sort_keys=True, separators=(",", ":"))


def dump_recurrence(recurrence: Recurrence) -> str:
    """The text to store. Equal rules give equal text."""
    if not isinstance(recurrence, Recurrence):
        raise WrongType(f"recurrence must be a Recurrence, such as Daily('03:00'), not {recurrence!r:.100}")
    try:
        return _canonical(_write_rule(recurrence))
    except (TypeError, RecursionError) as error:
        raise SerializationError(f"recurrence {type(recurrence).__name__} cannot be stored: {error}") from None


@lru_cache(maxsize=4096)
def _load_cached(text: str) -> Recurrence | None:
    """Only the built-in rules are known to be immutable, and so safe to cache. None for any other."""
    stored = json.loads(text)
    return _read_rule(stored) if "module" not in stored else None


def load_recurrence(text: str) -> Recurrence:
    """The rule in a stored text."""
    try:
        return _load_cached(text) or _read_rule(json.loads(text))
    except Exception as error:
        raise SerializationError(f"the stored recurrence {text:.200} cannot be read: {error}") from error


def _write_rule(rule: Recurrence) -> dict[str, Any]:
    kind = type(rule)
    if kind in _BUILT_IN.values():
        return {"type": kind.__name__} | {name: _as_argument(value) for name, value in vars(rule).items()}
    object.__new__(kind)  # refuses a subclass of list, say, whose contents are in no attribute
    fields = {}
    for name, value in _attributes(rule).items():
        try:
            fields[name] = _write(value)
        except TypeError as error:
            raise TypeError(f"its attribute {name!r}: {error}") from None
    return {"type": kind.__qualname__, "module": kind.__module__, "fields": fields}


def _as_argument(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, time) else value


def _attributes(rule: Recurrence) -> dict[str, object]:
    members = {name: member for base in reversed(type(rule).__mro__) for name, member in vars(base).items()}
    slots = [name for name, member in members.items() if isinstance(member, MemberDescriptorType)]
    return {
        name: getattr(rule, name)
        for name in (*vars(rule), *slots)
        if name != "__dict__" and hasattr(rule, name) and not isinstance(members.get(name), cached_property)
    }


def _read_rule(stored: dict[str, Any]) -> Recurrence:
    name = stored.pop("type")
    if "module" not in stored:
        if name not in _BUILT_IN:
            raise LookupError(f"this release has no rule named {name}")
        return Cron._from_stored(**stored) if name == "Cron" else _BUILT_IN[name](**stored)
    rule: Recurrence = object.__new__(_imported(Recurrence, stored["module"], name))
    for field, value in stored["fields"].items():
        object.__setattr__(rule, field, _read(value))
    return rule


def _imported(base: type, module: str, name: str) -> Any:
    named = [kind for kind in _descendants(base) if kind.__qualname__ == name]
    # A file is `__main__` to the process that runs it, and has its own name in those that import it.
    found = [kind for kind in named if kind.__module__ == module] or [
        kind for kind in named if module in _SCRIPTS or kind.__module__ in _SCRIPTS
    ]
    if len({kind.__module__ for kind in found}) != 1:
        raise LookupError(f"this process has not imported the class {module}.{name}")
    return found[-1]  # the latest definition: `dataclass(slots=True)` and a reload each leave an older one behind


def _descendants(base: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(base)
    for kind in children:
        yield kind
        yield from _descendants(kind)


def _write(value: Any) -> Any:
    """A JSON scalar as it is, and anything else as `{tag: contents}`."""
    kind = type(value)
    if kind in JSON_SCALARS:
        return value
    if isinstance(value, Recurrence):
        return {"rule": _write_rule(value)}
    if isinstance(value, Enum):
        return {"enum": [kind.__module__, kind.__qualname__, _write(value.value)]}
    if kind not in _TAGGED or (kind is ZoneInfo and value.key is None):
        raise TypeError(f"a value of type {kind.__name__} is not plain data")
    parts = [_write(part) for part in _TAGGED[kind][0](value)]
    return {kind.__name__: sorted(parts, key=_canonical) if kind in (set, frozenset) else parts}


def _read(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((tag, parts),) = stored.items()
    if tag == "rule":
        return _read_rule(parts)
    if tag == "enum":
        return _imported(Enum, *parts[:2])(_read(parts[2]))
    return _BUILDERS[tag]([_read(part) for part in parts])


def _clock_parts(value: Any) -> tuple[object, ...]:
    return value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold


# How each type is taken apart into simpler values, and put together again.
_TAGGED: dict[type, tuple[Callable[[Any], Any], Callable[[Any], object]]] = {
    list: (iter, list),
    tuple: (iter, tuple),
    set: (iter, set),
    frozenset: (iter, frozenset),
    dict: (dict.items, dict),
    range: (lambda it: [it.start, it.stop, it.step], lambda parts: range(*parts)),
    timedelta: (lambda it: [it.days, it.seconds, it.microseconds], lambda parts: timedelta(*parts)),
    date: (lambda it: [it.isoformat()], lambda parts: date.fromisoformat(*parts)),
    time: (_clock_parts, lambda parts: time.fromisoformat(parts[0]).replace(tzinfo=parts[1], fold=parts[2])),
    datetime: (_clock_parts, lambda parts: datetime.fromisoformat(parts[0]).replace(tzinfo=parts[1], fold=parts[2])),
    timezone: (lambda it: [it.utcoffset(None)], lambda parts: timezone(*parts)),
    ZoneInfo: (lambda it: [it.key], lambda parts: ZoneInfo(*parts)),
    Decimal: (lambda it: [str(it)], lambda parts: Decimal(*parts)),
    UUID: (lambda it: [str(it)], lambda parts: UUID(*parts)),
}
_BUILDERS = {kind.__name__: build for kind, (_, build) in _TAGGED.items()}
