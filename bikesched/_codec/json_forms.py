"""How the values of one annotation are written as JSON, and verified by reading them back."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from types import NoneType
from typing import Any, Generic, Protocol, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaSerializer, from_json, to_json

from bikesched._base.errors import MissingKey, SerializationError
from bikesched._codec.differences import TOO_DEEP, Fault, difference, item_step, unwritable
from bikesched._codec.envelope import KEY, MARK, restored, unwrap, wrap
from bikesched._codec.secret_fields import with_secrets, writes_secret
from bikesched._codec.sets import with_sorted_sets
from bikesched._codec.structure import is_array_scalar, layout_of

T = TypeVar("T")

_CACHE_SIZE = 4096
_ERRORS_SHOWN = 5
_MAX_INT_DIGITS = 4000  # pydantic may refuse to read back a longer int
_MANY_DIGITS = re.compile(r"[0-9.]{16}")  # a float holds any number that is shorter
_STRING_OR_FRACTION = re.compile(r'"(?:[^"\\]++|\\.)*+"|(-?[0-9]++[.eE][-+0-9eE]++)|[0-9]++')
_HOW_TO_TYPE = "Only plain JSON needs no type: annotate the function, pass returns=, or use a TypedJob or TypedEvent"


class Form(Protocol):
    """The stored form of one annotation. Whatever its methods raise, `explain` turns into a `Fault`."""

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]: ...

    def load(self, text: str) -> Any: ...


class TooLarge(Fault):
    def __init__(self, size: int, limit: int, at_least: bool = False) -> None:
        takes = f"takes {'at least ' if at_least else ''}{size:,} bytes"
        super().__init__(f"{takes}, more than max_payload ({limit:,}): store it elsewhere, send its key")


def _json_within(value: Any, limit: int) -> bytes:
    """A string that is too long is refused before it is written, which would take time and as much memory again."""
    if type(value) is str and len(value) + 2 > limit:
        raise TooLarge(len(value) + 2, limit, at_least=True)
    if len(data := to_json(value, inf_nan_mode="constants")) > limit:
        raise TooLarge(len(data), limit)
    return data


class ByAnnotation(Generic[T]):
    """A bounded cache. Annotations make poor dict keys: some have no hash, and `int | str` equals `str | int`."""

    def __init__(self, build: Callable[[Any], T]) -> None:
        self._build = build
        self._by_id: dict[int, tuple[object, T]] = {}  # holding the annotation keeps its id from being reused
        self._by_repr: dict[str, tuple[object, T]] = {}  # `list[Order]` is a new object each time it is written

    def get(self, annotation: object) -> T:
        if entry := self._by_id.get(id(annotation)):
            return entry[1]
        if len(self._by_id) >= _CACHE_SIZE:
            self._by_id.clear()
        if len(self._by_repr) >= _CACHE_SIZE:
            self._by_repr.clear()
        spelling = repr(annotation)
        entry = self._by_repr.get(spelling)
        if entry is None or entry[0] != annotation:
            entry = self._by_repr[spelling] = (annotation, self._build(annotation))
        self._by_id[id(annotation)] = (annotation, entry[1])
        return entry[1]


class JsonForm(Form):
    has_secrets = False  # the annotation has a `SecretStr` or the like, which `round_trip` refuses

    def round_trip_secrets(self, value: Any, limit: int) -> tuple[str, str, Any]:
        """The JSON with the values of the secrets, the JSON with asterisks, and what loading the first gives."""
        text, arrived = self.round_trip(value, limit)
        return text, text, arrived


class _Nothing(JsonForm):
    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        if value is not None:
            raise Fault(f"is of type {type(value).__name__}, but its annotation allows only None")
        return "null", None

    def load(self, text: str) -> Any:
        return None if text == "null" else self.round_trip(from_json(text), sys.maxsize)[1]


class _Untyped(JsonForm):
    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        if value is None:
            return "null", None
        data = _json_within(value, limit)
        text = data.decode()
        if text.startswith(MARK):
            raise Fault("is reserved as a first key", item_step(KEY))
        arrived = from_json(data)
        if fault := difference(value, arrived, exact=True):
            raise Fault(f"{fault.problem}. {_HOW_TO_TYPE}", fault.path)
        return text, arrived

    def load(self, text: str) -> Any:
        return from_json(unwrap(text)[0])


class _Typed(JsonForm):
    def __init__(self, annotation: Any) -> None:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        adapter.rebuild()
        self._annotation = annotation
        self._is_verbatim = annotation is str or annotation is int or annotation is bool
        self._is_record = isinstance(annotation, type) and layout_of(annotation) is not None
        parts = list(_subschemas(adapter.core_schema))
        self._may_need_hints = any(part["type"] in ("datetime", "time", "default") for part in parts)
        self._has_sets = any(part["type"] in ("set", "frozenset") for part in parts)
        self.has_secrets = any(map(writes_secret, parts))
        self._has_decimals = any(part["type"] == "decimal" for part in parts)
        self._reorders_keys = not self._is_record and any(part["type"] == "typed-dict" for part in parts)
        # Some models read only their aliases: those with an __init__ or a validator that looks at the raw keys.
        self._fallbacks: list[dict[str, Any]] = [{"by_alias": False}, {"by_alias": True}]
        # Some refuse their own defaults, as in `count: int = None`. Leave unset fields out, unless a default
        # comes from a factory, which might give the reader another value.
        self.has_factories = any(part.get("default_factory", list) not in (list, dict, set) for part in parts)
        if not self.has_factories:
            self._fallbacks += [{**options, "exclude_unset": True} for options in self._fallbacks]
        self._validate = adapter.validator.validate_python
        self._parse = adapter.validator.validate_json
        self._serializer = SchemaSerializer(adapter.core_schema, {"ser_json_inf_nan": "constants"})

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        if self._is_verbatim and type(value) is self._annotation:
            data = _json_within(value, limit)
            if type(value) is str or len(data) <= _MAX_INT_DIGITS:
                return data.decode(), value  # JSON holds it exactly, so there is nothing to verify
        if not (type(value) is self._annotation and self._is_record):
            value = self._validated(value)
        try:
            # pydantic's warnings quote values, and reading the text back finds the same problems.
            data = self._serializer.to_json(value, by_alias=False, round_trip=True, warnings=False, fallback=_item)
            return self._verified(value, data, limit)
        except TooLarge:
            raise
        except (Fault, ValidationError) as error:
            failure = error
        for options in self._fallbacks:
            try:
                # A model writes NaN and the infinities as null, but leaves them alone on the way to Python objects.
                plain = self._serializer.to_python(value, mode="json", round_trip=True, warnings=False, **options)
                return self._verified(value, to_json(plain, inf_nan_mode="constants"), limit)
            except Fault as fault:
                failure = fault if options is self._fallbacks[0] else failure
            except ValidationError:
                continue
        raise failure

    def round_trip_secrets(self, value: Any, limit: int) -> tuple[str, str, Any]:
        if not (type(value) is self._annotation and self._is_record):
            value = self._validated(value)
        failures: list[Exception] = []
        for options in self._fallbacks:
            dump = partial(self._serializer.to_python, value, round_trip=True, warnings=False, **options)
            dumps = dump(mode="json"), dump()
            real, masked = (to_json(with_secrets(*dumps, mask), inf_nan_mode="constants") for mask in (False, True))
            try:
                text, arrived = self._verified(value, real, limit)
            except (Fault, ValidationError) as error:
                failures.append(error)
            else:
                return text, masked.decode(), arrived
        raise failures[0]

    def load(self, text: str) -> Any:
        if text.startswith(MARK):
            text, hints = unwrap(text)
            return restored(self.load(text), hints)
        if self._has_decimals and _MANY_DIGITS.search(text):
            text = _STRING_OR_FRACTION.sub(_quoted_if_inexact, text)
        value = self._parse(text, by_alias=True, by_name=True)
        if self._reorders_keys:
            _order_keys(value, from_json(text))
        return with_sorted_sets(value) if self._has_sets else value

    def _validated(self, given: Any) -> Any:
        value = self._validate(given, by_alias=True, by_name=True)
        if fault := difference(given, value):
            raise fault
        if self._reorders_keys:
            _order_keys(value, given)
        return value

    def _verified(self, value: Any, data: bytes, limit: int) -> tuple[str, Any]:
        if self._may_need_hints:
            data = wrap(data.decode(), value).encode()
        if len(data) > limit:
            raise TooLarge(len(data), limit)
        text = data.decode()
        arrived = self.load(text)
        if fault := difference(value, arrived):
            raise fault
        return text, arrived


def _item(unknown: Any) -> Any:
    """For what pydantic cannot write: a dataclass holds whatever it was given, such as numpy's numbers."""
    return unknown.item() if is_array_scalar(unknown) else to_json(unknown)


def _quoted_if_inexact(found: re.Match[str]) -> str:
    """pydantic reads a bare number through a float, which would round a `numeric` from SQL on its way to a Decimal."""
    number = found[1]
    return f'"{number}"' if number and Decimal(repr(float(number))) != Decimal(number) else found[0]


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """A pydantic core schema, and all those within it."""
    if isinstance(schema, dict):
        if "type" in schema:
            yield schema
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _subschemas(part)


def _order_keys(value: object, like: object) -> None:
    """Undo pydantic's sorting of a TypedDict's keys into the order of their declaration."""
    if value is like:
        return
    if isinstance(value, dict) and isinstance(like, dict):
        if value.keys() == like.keys():
            for key in like:
                value[key] = value.pop(key)
        value, like = list(value.values()), list(like.values())
    if isinstance(value, list | tuple) and isinstance(like, list | tuple):
        for ours, theirs in zip(value, like, strict=False):
            _order_keys(ours, theirs)


def _build(annotation: Any) -> JsonForm:
    if annotation is None or annotation is NoneType:
        return _Nothing()
    if annotation is Any or annotation is object:
        return _Untyped()
    try:
        return _Typed(annotation)
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(" Set `arbitrary")[0]
        raise Fault(f"has the type {annotation!r}, which pydantic cannot store: {reason}") from None


form_of = ByAnnotation(_build).get


def has_default_factories(annotation: object) -> bool:
    """Whether loading may make up a value, such as an id or the time, for a field that the text lacks."""
    try:
        return isinstance(form := form_of(annotation), _Typed) and form.has_factories
    except Fault:  # a user's serializer may store types that pydantic does not know
        return False


def refusal(error: Exception, what: str, value: object = None) -> SerializationError:
    """Raise this `from None`: pydantic's own exceptions quote the value."""
    # A refusal that passed through a user's serializer is worded again, now that `what` is known.
    if isinstance(error, MissingKey):
        return MissingKey(error.key_id, what)
    fault = getattr(error, "_fault", None) or explain(error, value)
    refused = SerializationError(fault.describe(what))
    vars(refused)["_fault"] = Fault(fault.problem, fault.path)
    return refused


def explain(error: Exception, value: object = None) -> Fault:
    """Say what went wrong in writing `value` or in reading a text, without quoting either."""
    if isinstance(error, Fault):
        return error
    if isinstance(error, RecursionError):
        return Fault(TOO_DEEP)
    if not isinstance(error, ValidationError):
        return unwritable(value) or Fault(f"could not be converted: {type(error).__name__}: {error}")
    details = error.errors(include_url=False, include_input=False)
    if details[0]["type"] in ("json_invalid", "recursion_loop", "string_unicode") and (fault := unwritable(value)):
        return fault
    shown = [f"{_path(each['loc'])}: {each['msg']}".removeprefix(": ") for each in details[:_ERRORS_SHOWN]]
    if len(details) > _ERRORS_SHOWN:
        shown.append(f"and {len(details) - _ERRORS_SHOWN} more")
    return Fault(f"is not a valid {error.title}: {'; '.join(shown)}")


def _path(location: tuple[int | str, ...]) -> str:
    return "".join(f".{step:.60}" if isinstance(step, str) else item_step(step) for step in location).removeprefix(".")
