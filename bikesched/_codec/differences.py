"""Finds the part of a value that did not survive being stored.

`==` cannot decide that: NaN differs from itself, a class may compare only its id, and a dataclass may not compare at
all. Nothing here quotes a value, which may be a secret.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic_core import to_json

from bikesched._codec.structure import SCALARS, SECRETS, SEQUENCES, Layout, is_array_scalar, layout_of, parts_of

MAX_DEPTH = 200  # pydantic's JSON parser reads no deeper
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or contains itself"

_MISSING: Any = object()


class Fault(Exception):
    """What is wrong with a value, and where: `path` is like `.items[2].secret`, and empty for the whole."""

    def __init__(self, problem: str, path: str = "") -> None:
        self.problem = problem
        self.path = path

    def under(self, step: str) -> Fault:
        self.path = step + self.path
        return self

    def describe(self, what: str) -> str:
        return f"{what}: {self.path.removeprefix('.')} {self.problem}" if self.path else f"{what} {self.problem}"


def item_step(key: object) -> str:
    """How a path names an item of a list or a dict."""
    return f"[{key!r:.60}]"


def difference(sent: Any, arrived: Any, *, exact: bool = False) -> Fault | None:
    """The first part that differs. A number or a string may arrive as an equal one of another class, unless `exact`."""
    kind = type(sent)
    if kind is type(arrived):
        if kind in SCALARS:
            return None if sent == arrived else _leaf(sent, arrived, exact)
        if sent is arrived:
            return None
        if layout := layout_of(kind):
            return _fields(sent, arrived, layout)
    elif isinstance(arrived, RootModel) and not isinstance(sent, RootModel):
        return difference(sent, arrived.root)
    if isinstance(sent, SEQUENCES):
        return _sequence(sent, arrived, exact)
    if isinstance(sent, dict | Mapping):
        return _mapping(sent, arrived, exact)
    if layout := layout_of(kind):
        return _other_class(sent, arrived, layout)
    return _leaf(sent, arrived, exact)


def _fields(sent: Any, arrived: Any, layout: Layout) -> Fault | None:
    fields, _, is_model, flat = layout
    if flat and sent.__dict__ == arrived.__dict__:
        return None
    for name, plain in fields.items():
        ours, theirs = getattr(sent, name, _MISSING), getattr(arrived, name, _MISSING)
        if not (plain and ours == theirs) and (fault := difference(ours, theirs)):
            return fault.under(f".{name}")
    if is_model:
        if sent.__pydantic_extra__ and (fault := difference(sent.__pydantic_extra__, arrived.__pydantic_extra__ or {})):
            return fault
        for name, ours in (sent.__pydantic_private__ or {}).items():
            if difference(ours, arrived.__pydantic_private__.get(name, _MISSING)):
                return Fault("is a private attribute, which is not stored: make it a field", f".{name}")
    return None


def _other_class(sent: Any, arrived: Any, layout: Layout) -> Fault | None:
    if _without_parameters(type(sent)) is _without_parameters(type(arrived)):
        return _fields(sent, arrived, layout)
    if isinstance(sent, type(arrived)):
        for name in layout.fields:
            if not hasattr(arrived, name):
                return Fault(
                    f"would be lost: {type(sent).__name__} would arrive as {type(arrived).__name__}", f".{name}"
                )
    return _changed_type(sent, arrived)


def _without_parameters(kind: type) -> type:
    return (issubclass(kind, BaseModel) and kind.__pydantic_generic_metadata__["origin"]) or kind


def _sequence(sent: Any, arrived: Any, exact: bool) -> Fault | None:
    if not isinstance(arrived, type(sent)):
        return _changed_type(sent, arrived)
    if len(sent) != len(arrived):
        return Fault(f"would arrive with {len(arrived)} items instead of {len(sent)}")
    if _equal_scalars(sent, arrived):
        return None
    for index, (ours, theirs) in enumerate(zip(sent, arrived, strict=True)):
        if fault := difference(ours, theirs, exact=exact):
            return fault.under(item_step(index))
    return None


def _equal_scalars(sent: Any, arrived: Any) -> bool:
    kinds = list(map(type, sent))
    return SCALARS.issuperset(kinds) and sent == arrived and kinds == list(map(type, arrived))


def _mapping(sent: Any, arrived: Any, exact: bool) -> Fault | None:
    if not isinstance(arrived, dict | Mapping):
        return _ignored_key(sent, arrived) if layout_of(type(arrived)) else _changed_type(sent, arrived)
    if exact and type(sent) is not type(arrived):
        return _changed_type(sent, arrived)
    for key, ours in sent.items():
        if key not in arrived or (exact and type(key) is not str):
            problem = "would be lost" if type(key) is str else f"would lose its key of type {type(key).__name__}"
            return Fault(problem, item_step(key))
        if fault := difference(ours, arrived[key], exact=exact):
            return fault.under(item_step(key))
    return None if len(sent) == len(arrived) else Fault("would arrive with more keys")


def _ignored_key(given: Any, built: Any) -> Fault | None:
    """pydantic builds a model from a dict. Find a key that the model ignored, as its value would be lost."""
    parts: Iterable[tuple[object, Any, Any]] = ()
    if isinstance(given, list) and isinstance(built, SEQUENCES):
        parts = zip(range(len(given)), given, built, strict=False)
    elif isinstance(given, dict) and isinstance(built, dict):
        parts = ((key, given[key], built[key]) for key in given if key in built)
    elif isinstance(given, Mapping) and (names := _accepted_keys(built.__class__)):
        for key in given:
            if key not in names:
                return Fault(f"would be lost: {type(built).__name__} has no such field", item_step(key))
        parts = ((key, part, getattr(built, names[key], None)) for key, part in given.items())
    for key, part, result in parts:
        if type(part) not in SCALARS and (fault := _ignored_key(part, result)):
            return fault.under(item_step(key))
    return None


@lru_cache(maxsize=4096)
def _accepted_keys(kind: Any) -> dict[object, str]:
    """The field that each key fills. Empty if the class handles unknown keys itself."""
    layout = layout_of(kind)
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    validators = kind.__pydantic_decorators__.model_validators if hasattr(kind, "__pydantic_decorators__") else {}
    if not layout or config.get("extra") or any(each.info.mode != "after" for each in validators.values()):
        return {}
    names: dict[object, str] = {name: name for name in (*layout.fields, *getattr(kind, "__dataclass_fields__", ()))}
    for name, field in getattr(kind, "__pydantic_fields__", {}).items():
        alias = field.validation_alias or field.alias or name
        for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            names[choice.path[0] if isinstance(choice, AliasPath) else choice] = name
    return names


def _leaf(sent: Any, arrived: Any, exact: bool) -> Fault | None:
    kind: Any = type(sent)
    stands_for = type(sent.item()) if is_array_scalar(sent) and not exact else kind
    if stands_for is type(arrived) or kind is type(arrived) or not (exact or bool in (stands_for, type(arrived))):
        if sent == arrived or (sent != sent and arrived != arrived):
            return None
        # In the hour that a clock change repeats, `==` is False for any two times in different zones.
        if isinstance(sent, datetime) and isinstance(arrived, datetime) and sent.isoformat() == arrived.isoformat():
            return None
    if isinstance(sent, SECRETS):
        return Fault("is a secret, which would arrive masked: send a reference to it, or annotate it and use Encrypted")
    if kind is not type(arrived):
        return _changed_type(sent, arrived)
    if not _defines_equality(kind) and getattr(sent, "__dict__", None):
        return difference(vars(sent), vars(arrived))
    return Fault("would arrive with another value")


def _defines_equality(kind: type) -> bool:
    return any("__eq__" in vars(base) for base in kind.__mro__[:-1])


def _changed_type(sent: object, arrived: object) -> Fault:
    return Fault(f"is of type {_type_name(sent)} and would arrive as {_type_name(arrived)}")


def _type_name(value: object) -> str:
    """numpy calls its own truth values `bool` too."""
    kind = type(value)
    return f"{kind.__module__}.{kind.__name__}" if is_array_scalar(value) else kind.__name__


def unwritable(value: Any, depth: int = 0) -> Fault | None:
    """The part that JSON cannot hold, to explain why writing failed."""
    if depth > MAX_DEPTH:
        return Fault(TOO_DEEP)
    if (layout := layout_of(type(value))) or isinstance(value, (*SEQUENCES, Mapping)):
        for key, part in value.items() if isinstance(value, Mapping) and not layout else parts_of(value):
            if fault := unwritable(part, depth + 1):
                return fault if fault.problem == TOO_DEEP else fault.under(f".{key}" if layout else item_step(key))
        return None
    try:
        to_json(value)
    except Exception:
        if isinstance(value, str):
            return Fault("holds a lone surrogate, which is not valid Unicode")
        if isinstance(value, bytes | bytearray):
            return Fault("holds bytes that are not UTF-8: encode them, for example in base64")
        return Fault(f"is of type {_type_name(value)}, which has no JSON form")
    return None
