"""How the values of one annotation are written as JSON, and proved to come back as they were."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import NoneType
from typing import Any, Generic, Protocol, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaSerializer, from_json, to_json

from bikesched._model.differences import TOO_DEEP, Fault, difference, item_step, layout_of, unwritable
from bikesched._model.zones import MARK, has_datetimes, unwrap, with_zones, wrap, zones_in

T = TypeVar("T")

_CACHE_SIZE = 4096
_ERRORS_SHOWN = 5
_HOW_TO_TYPE = "Only plain JSON needs no type: annotate the function, pass returns=, or use a TypedJob or TypedEvent"


class Form(Protocol):
    """The stored form of one annotation. Whatever its methods raise, `explain` turns into a `Fault`."""

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]: ...

    def load(self, text: str) -> Any: ...


class TooLarge(Fault):
    def __init__(self, size: int, limit: int) -> None:
        super().__init__(f"takes {size:,} bytes, more than max_payload ({limit:,}): store it elsewhere, send its key")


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


class _Nothing:
    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        if value is not None:
            raise Fault(f"is of type {type(value).__name__}, but its annotation allows only None")
        return "null", None

    def load(self, text: str) -> Any:
        return None if text == "null" else self.round_trip(from_json(text), sys.maxsize)[1]


class _Untyped:
    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        if value is None:
            return "null", None
        data = to_json(value, inf_nan_mode="constants")
        if len(data) > limit:
            raise TooLarge(len(data), limit)
        text = data.decode()
        if text.startswith(MARK):
            raise Fault("is reserved as a first key", item_step("$zones"))
        arrived = from_json(data)
        if fault := difference(value, arrived, exact=True):
            raise Fault(f"{fault.problem}. {_HOW_TO_TYPE}", fault.path)
        return text, arrived

    def load(self, text: str) -> Any:
        return from_json(unwrap(text)[0] if text.startswith(MARK) else text)


class _Typed:
    def __init__(self, annotation: Any) -> None:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        adapter.rebuild()
        self._annotation = annotation
        self._is_record = isinstance(annotation, type) and layout_of(annotation) is not None
        self._has_datetimes = has_datetimes(adapter.core_schema)
        self._validate = adapter.validator.validate_python
        self._parse = adapter.validator.validate_json
        self._serializer = SchemaSerializer(adapter.core_schema, {"ser_json_inf_nan": "constants"})

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        if not (type(value) is self._annotation and self._is_record):
            given, value = value, self._validate(value, by_alias=True, by_name=True)
            if fault := difference(given, value):
                raise fault
        try:
            # pydantic's warnings quote values, and the proof finds all that they would.
            data = self._serializer.to_json(value, by_alias=False, round_trip=True, warnings=False)
            return self._proved(value, data, limit)
        except TooLarge:
            raise
        except (Fault, ValidationError) as error:
            failure = error
        # Some models read only their aliases: those with an __init__ or a validator that looks at the raw keys.
        for by_alias in (False, True):
            try:
                return self._proved(value, self._write_keeping_nan(value, by_alias), limit)
            except Fault as fault:
                failure = failure if by_alias else fault
            except ValidationError:
                continue
        raise failure

    def load(self, text: str) -> Any:
        if text.startswith(MARK):
            text, zones = unwrap(text)
            return with_zones(self.load(text), dict(zones))
        return self._parse(text, by_alias=True, by_name=True)

    def _write_keeping_nan(self, value: Any, by_alias: bool) -> bytes:
        """A model writes NaN and the infinities as null, but leaves them alone on the way to Python objects."""
        plain = self._serializer.to_python(value, mode="json", by_alias=by_alias, round_trip=True, warnings=False)
        return to_json(plain, inf_nan_mode="constants")

    def _proved(self, value: Any, data: bytes, limit: int) -> tuple[str, Any]:
        if self._has_datetimes and (zones := zones_in(value)):
            data = wrap(data.decode(), zones).encode()
        if len(data) > limit:
            raise TooLarge(len(data), limit)
        text = data.decode()
        arrived = self.load(text)
        if fault := difference(value, arrived):
            raise fault
        return text, arrived


def _build(annotation: Any) -> Form:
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
