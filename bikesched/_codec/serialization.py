"""Payloads, results and events as stored text. A value arrives as it was sent, or is refused when sent."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Literal, Protocol, runtime_checkable
from uuid import UUID

from pydantic import SecretBytes, SecretStr
from pydantic_core import to_json

from bikesched._base.errors import MissingKey, SerializationError, WrongType
from bikesched._codec.concealing import Concealer, unreadable_note
from bikesched._codec.differences import Fault, difference, item_step
from bikesched._codec.encryption import Encrypted, EncryptedForm, Plaintext, identity_of
from bikesched._codec.envelope import unwrap, wrap
from bikesched._codec.json_forms import ByAnnotation, Form, TooLarge, form_of, has_default_factories, refusal
from bikesched._codec.keyring import ENCRYPTED, Keyring, key_id_of
from bikesched._codec.sets import with_sorted_sets
from bikesched._codec.structure import JSON_SCALARS, layout_of, parts_of

PREVIEW_LENGTH = 4_000  # characters, as in bikesched_preview


@runtime_checkable
class Serializer(Protocol):
    """Turns values into stored text and back. Pass one as `serializer=`, for example to encrypt what is stored.

    `annotation` is the value's declared type, or `Any`. Each dumped text is loaded again at once, and the value is
    refused if it came back different. Errors, reasons and progress pass through it too, as values of type `str`.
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
            raise refusal(error, "the value", value) from None

    def load(self, text: str, annotation: Any) -> object:
        """Return the value in `text`, or raise `SerializationError` if it does not fit `annotation`."""
        try:
            return form_of(annotation).load(text)
        except Exception as error:
            raise refusal(error, "the value") from None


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

    __slots__ = ("_annotation", "_form", "_has_factories", "_keyring", "_limit")

    def __init__(self, annotation: object, serializer: Serializer | None, limit: int) -> None:
        self._annotation = annotation
        self._keyring = _keyring_of(serializer)
        self._form: Form | None = None
        if serializer is not None and type(serializer) is not Encrypted:
            self._form = _CustomForm(serializer, annotation)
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
            raise refusal(error, what, value) from None

    def load(self, text: str, what: str) -> Any:
        """The value in a stored text."""
        try:
            return (self._form or self._find_form()).load(text)
        except Exception as error:
            if text.startswith(ENCRYPTED) and not isinstance(self._form, _CustomForm) and self._keyring is None:
                raise MissingKey(key_id_of(text), what) from None
            raise refusal(error, what) from None

    def same(self, text: str, other: str) -> bool:
        """Whether two stored texts hold the same value. A serializer that encrypts writes another text each time."""
        with suppress(SerializationError, Fault):
            if text != other and self._keyring is not None:
                return Plaintext.of(text, self._keyring).json == Plaintext.of(other, self._keyring).json
            if text != other and isinstance(self._form, _CustomForm):
                one, two = self.load(text, "it"), self.load(other, "it")
                return repr(one) == repr(two) and difference(one, two, exact=True) is None
        return text == other

    def is_up_to_date(self, stored: str, new: str) -> bool:
        """Whether storing `new` would change neither the value nor its key."""
        return (self._keyring is None or stored.startswith(self._keyring.header)) and self.same(stored, new)

    def identity(self, text: str) -> str:
        """What to hash in place of a stored text, since re-encrypting changes that."""
        return identity_of(text, self._keyring) if self._keyring and text.startswith(ENCRYPTED) else text

    def loads_differently(self, text: str, value: object) -> bool:
        """Whether another load of `text` would not give `value`, since a default factory fills in what it lacks."""
        if self._has_factories is None:
            self._has_factories = has_default_factories(self._annotation)
        return self._has_factories and difference(value, self.load(text, "it")) is not None

    def _find_form(self) -> Form:
        # On first use, so that a model may refer to a class that is defined after its handler.
        keyring, annotation = self._keyring, self._annotation
        self._form = form_of(annotation) if keyring is None else EncryptedForm(keyring, annotation)
        return self._form


class Codecs:
    """One node's codecs: `of(annotation)` gives the `Codec` for an annotation, and never raises.

    Attributes:
        keyring: The keys, if the serializer is `Encrypted`.
        texts: Stores and reads errors, reasons and progress.
    """

    def __init__(self, serializer: Serializer | None, max_payload: int) -> None:
        if serializer is not None and (isinstance(serializer, type) or not isinstance(serializer, Serializer)):
            raise WrongType("serializer must be an object with dump(value, annotation) and load(text, annotation)")
        own = None if type(serializer) is JsonSerializer else serializer
        self.keyring = _keyring_of(own)
        self.texts = Concealer(None if own is None else Codec(str, own, sys.maxsize))
        self._own = own
        self._limit = max_payload
        self.of = ByAnnotation(lambda annotation: Codec(annotation, own, max_payload)).get

    def dump_untyped(self, value: object, what: str) -> str:
        """The text for a value whose annotation only its consumer knows. Its parts are stored by their own types."""
        if kind := _own_annotation(type(value)):
            return self.of(kind).dump(value, what)
        try:
            if type(self._own) is Encrypted:
                return self._encrypt_untyped(value, self._own._keyring)
            plain = _as_plain(value)
        except Exception as error:
            raise refusal(error, what, value) from None
        text = self.of(Any).dump(plain, what)
        return wrap(text, value) if self._own is None and plain != value else text

    def missing_key(self, text: str) -> str | None:
        """The id of the key that a stored text is encrypted with, if this node cannot decrypt it."""
        if not text.startswith(ENCRYPTED) or (self.keyring is not None and self.keyring.has_key_of(text)):
            return None
        if self._own is not None and self.keyring is None:  # it may pass the text on to an `Encrypted`
            with suppress(SerializationError):
                self.of(Any).load(text, "it")
                return None
        return key_id_of(text)

    def shown(self, text: str, preview: bool = False) -> str:
        """A stored value for operators: decrypted, and with its secrets masked. A `preview` may have been cut short."""
        if not text.startswith(ENCRYPTED):
            return text
        if self.keyring is None or not self.keyring.has_key_of(text):
            return f"[{unreadable_note(text)}]"
        try:
            json, masked, _ = Plaintext.of(text, self.keyring)
        except Fault:
            return "[encrypted, and too long to show here]" if preview else "[encrypted, and damaged]"
        return unwrap(masked or json)[0][: PREVIEW_LENGTH if preview else None]

    def shown_as_json(self, text: str, preview: bool = False) -> str:
        """The same, but a serializer of the user's own loads it too, if it can without the value's type."""
        if self._own is not None and self.keyring is None and not text.startswith(ENCRYPTED):
            with suppress(ValueError):
                return to_json(self.of(Any).load(text, "it"), inf_nan_mode="constants").decode()
        return self.shown(text, preview)

    def _encrypt_untyped(self, value: object, keyring: Keyring) -> str:
        plain, form = _as_plain(value, "real"), form_of(Any)
        text = form.round_trip(plain, self._limit)[0]
        if plain == value:
            return keyring.encrypt(text)
        masked = form.round_trip(_as_plain(value, "masked"), sys.maxsize)[0]
        return Plaintext(wrap(text, value), "" if masked == text else masked).encrypted(keyring)


def _keyring_of(serializer: Serializer | None) -> Keyring | None:
    return serializer._keyring if isinstance(serializer, Encrypted) else None


def _find_annotation(kind: type) -> type | None:
    """The annotation to store a value of this class by, if any. pydantic knows UUID, but not asyncpg's subclass."""
    if layout_of(kind) or issubclass(kind, (Enum, PurePath, SecretStr, SecretBytes)):
        return kind
    return next((base for base in (datetime, date, time, timedelta, UUID, Decimal) if issubclass(kind, base)), None)


_own_annotation: Callable[[type], type | None] = lru_cache(maxsize=4096)(_find_annotation)


def _as_plain(value: Any, secrets: Literal["real", "masked"] | None = None) -> Any:
    kind: type = type(value)
    if kind is not dict and kind is not list:
        if (annotation := _own_annotation(kind)) is None:
            return value
        form = form_of(annotation)
        if secrets is None or not form.has_secrets:
            return form_of(Any).load(form.round_trip(value, sys.maxsize)[0])
        real, masked, _ = form.round_trip_secrets(value, sys.maxsize)
        return form_of(Any).load(real if secrets == "real" else masked)
    plain = value.copy()
    for key, part in parts_of(value):
        if type(part) not in JSON_SCALARS:
            try:
                plain[key] = _as_plain(part, secrets)
            except Fault as fault:
                raise fault.under(item_step(key)) from None
    return plain
