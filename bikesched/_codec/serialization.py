"""Payloads, results and events as stored text. A value arrives as it was sent, or is refused when sent."""

from __future__ import annotations

import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Protocol, runtime_checkable
from uuid import UUID

from bikesched._base.errors import SerializationError, WrongType
from bikesched._codec.differences import Fault, difference, item_step
from bikesched._codec.envelope import wrap
from bikesched._codec.json_forms import ByAnnotation, Form, TooLarge, explain, form_of, has_default_factories
from bikesched._codec.sets import with_sorted_sets
from bikesched._codec.structure import JSON_SCALARS, layout_of, parts_of


@runtime_checkable
class Serializer(Protocol):
    """Turns values into stored text and back. Pass one as `serializer=`, for example to encrypt what is stored.

    `annotation` is the value's declared type, or `Any`. Each dumped text is loaded again at once, and the value is
    refused if it came back different.
    """

    def dump(self, value: Any, annotation: Any) -> str:
        """Return the text to store. It may hold no NUL and no lone surrogate."""

    def load(self, text: str, annotation: Any) -> object:
        """Return the value that `text` was made from."""


class JsonSerializer:
    """The default serializer: JSON, written and validated by pydantic. Wrap it or subclass it to add to it."""

    def dump(self, value: Any, annotation: Any) -> str:
        """Return `value` as JSON, or raise `SerializationError` if it would not load back the same."""
        try:
            return form_of(annotation).round_trip(value, sys.maxsize)[0]
        except Exception as error:
            raise _refusal(error, "the value", value) from None

    def load(self, text: str, annotation: Any) -> object:
        """Return the value in `text`, or raise `SerializationError` if it does not fit `annotation`."""
        try:
            return form_of(annotation).load(text)
        except Exception as error:
            raise _refusal(error, "the value") from None


def _refusal(error: Exception, what: str, value: object = None) -> SerializationError:
    """Raise this `from None`: pydantic's own exceptions quote the value."""
    # A refusal that passed through a user's serializer is worded again, now that `what` is known.
    fault = getattr(error, "_fault", None) or explain(error, value)
    refusal = SerializationError(fault.describe(what))
    vars(refusal)["_fault"] = Fault(fault.problem, fault.path)
    return refusal


class _CustomForm:
    """A user's serializer, with the same size limit and read-back check as the default."""

    def __init__(self, serializer: Serializer, annotation: object) -> None:
        self._serializer = serializer
        self._annotation = annotation

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        text = self._serializer.dump(value, self._annotation)
        if not isinstance(text, str) or "\0" in text:
            raise Fault(f"cannot be stored: {type(self._serializer).__name__}.dump must return a str with no NUL")
        if (size := len(text.encode())) > limit:
            raise TooLarge(size, limit)
        arrived = self.load(text)
        if fault := difference(value, arrived):
            raise fault
        return text, arrived

    def load(self, text: str) -> Any:
        return with_sorted_sets(self._serializer.load(text, self._annotation))


class Codec:
    """Stores the values of one annotation. `what` names the value in a `SerializationError`, the only error raised."""

    __slots__ = ("_annotation", "_form", "_has_factories", "_limit")

    def __init__(self, annotation: object, serializer: Serializer | None, limit: int) -> None:
        self._annotation = annotation
        self._form: Form | None = None if serializer is None else _CustomForm(serializer, annotation)
        self._limit = limit
        self._has_factories: bool | None = None

    @property
    def annotation(self) -> object:
        return self._annotation

    def dump(self, value: object, what: str) -> str:
        """The text to store."""
        return self.round_trip(value, what)[0]

    def round_trip(self, value: object, what: str) -> tuple[str, Any]:
        """The text to store, and the value that loading it gives."""
        try:
            return (self._form or self._find_form()).round_trip(value, self._limit)
        except Exception as error:
            raise _refusal(error, what, value) from None

    def load(self, text: str, what: str) -> Any:
        """The value in a stored text."""
        try:
            return (self._form or self._find_form()).load(text)
        except Exception as error:
            raise _refusal(error, what) from None

    def loads_differently(self, text: str, value: object) -> bool:
        """Whether another load of `text` would not give `value`, since a default factory fills in what it lacks."""
        if self._has_factories is None:
            self._has_factories = has_default_factories(self._annotation)
        return self._has_factories and difference(value, self.load(text, "it")) is not None

    def _find_form(self) -> Form:
        # On first use, so that a model may refer to a class that is defined after its handler.
        self._form = form_of(self._annotation)
        return self._form


class Codecs:
    """One node's codecs: `of(annotation)` gives the `Codec` for an annotation, and never raises."""

    def __init__(self, serializer: Serializer | None, max_payload: int) -> None:
        if serializer is not None and (isinstance(serializer, type) or not isinstance(serializer, Serializer)):
            raise WrongType("serializer must be an object with dump(value, annotation) and load(text, annotation)")
        own = None if type(serializer) is JsonSerializer else serializer
        self._writes_json = own is None
        self.of = ByAnnotation(lambda annotation: Codec(annotation, own, max_payload)).get

    def dump_untyped(self, value: object, what: str) -> str:
        """The text for a value whose annotation only its consumer knows. Its parts are stored by their own types."""
        if kind := _own_annotation(type(value)):
            return self.of(kind).dump(value, what)
        try:
            plain = _as_plain(value)
        except Exception as error:
            raise _refusal(error, what, value) from None
        text = self.of(Any).dump(plain, what)
        return wrap(text, value) if self._writes_json and plain != value else text


def _find_annotation(kind: type) -> type | None:
    """The annotation to store a value of this class by, if any. pydantic knows UUID, but not asyncpg's subclass."""
    if layout_of(kind) or issubclass(kind, Enum | PurePath):
        return kind
    return next((base for base in (datetime, date, time, timedelta, UUID, Decimal) if issubclass(kind, base)), None)


_own_annotation: Callable[[type], type | None] = lru_cache(maxsize=4096)(_find_annotation)


def _as_plain(value: Any) -> Any:
    kind: type = type(value)
    if kind is not dict and kind is not list:
        if (annotation := _own_annotation(kind)) is None:
            return value
        return form_of(Any).load(form_of(annotation).round_trip(value, sys.maxsize)[0])
    plain = value.copy()
    for key, part in parts_of(value):
        if type(part) not in JSON_SCALARS:
            try:
                plain[key] = _as_plain(part)
            except Fault as fault:
                raise fault.under(item_step(key)) from None
    return plain
