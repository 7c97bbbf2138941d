"""The serializer that encrypts."""

from __future__ import annotations

import os
import sys
from base64 import urlsafe_b64encode
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic_core import from_json

from bikesched._codec.json_forms import form_of, refusal
from bikesched._codec.keyring import ENCRYPTED, Key, Keyring, nonce_of

_WAS_PLAIN = "plain"


class Plaintext(NamedTuple):
    """What a ciphertext holds. The fields are joined by NUL, which no JSON has, and empty ones at the end are left out.

    Attributes:
        masked: If the value has secrets: its JSON with asterisks in their place.
        origin: If it has been re-encrypted: its first nonce, or that it was first stored unencrypted.
    """

    json: str
    masked: str = ""
    origin: str = ""

    @classmethod
    def of(cls, stored: str, keyring: Keyring) -> Plaintext:
        """An unencrypted text is its own JSON."""
        return cls(*keyring.decrypt(stored).split("\0")) if stored.startswith(ENCRYPTED) else cls(stored)

    def encrypted(self, keyring: Keyring) -> str:
        return keyring.encrypt("\0".join(self).rstrip("\0"))


class EncryptedForm:
    """The JSON form of an annotation, encrypted. Only the JSON is read back, and only it counts against the limit."""

    def __init__(self, keyring: Keyring, annotation: object) -> None:
        self._keyring = keyring
        self._json = form_of(annotation)

    def round_trip(self, value: Any, limit: int) -> tuple[str, Any]:
        if self._json.has_secrets:
            text, masked, arrived = self._json.round_trip_secrets(value, limit)
            return Plaintext(text, masked).encrypted(self._keyring), arrived
        text, arrived = self._json.round_trip(value, limit)
        return self._keyring.encrypt(text), arrived

    def load(self, text: str) -> Any:
        if text.startswith(ENCRYPTED):
            text = self._keyring.decrypt(text).partition("\0")[0]
        return self._json.load(text)


class Encrypted:
    """A serializer that encrypts what `JsonSerializer` would store, and also takes `SecretStr`.

    It needs the extra `encryption`. It reads values that were stored unencrypted too.

    Args:
        keys: One key or a list. The first encrypts, and any decrypts. A key is 32 bytes in URL-safe base64, and one
            string may hold several, separated by commas.

    Raises:
        InvalidArgument: A key is malformed.
    """

    def __init__(self, keys: Key | Iterable[Key]) -> None:
        self._keyring = Keyring(keys)

    def __repr__(self) -> str:
        return f"<Encrypted with the keys {', '.join(self.key_ids)}>"

    @staticmethod
    def generate_key() -> str:
        """A new random key."""
        return urlsafe_b64encode(os.urandom(32)).decode()

    @property
    def key_ids(self) -> tuple[str, ...]:
        """The ids by which stored values, logs and errors name the keys. They are no secret."""
        return self._keyring.ids

    def dump(self, value: Any, annotation: Any) -> str:
        """Return `value` encrypted, or raise `SerializationError` if it would not load back the same."""
        try:
            return EncryptedForm(self._keyring, annotation).round_trip(value, sys.maxsize)[0]
        except Exception as error:
            raise refusal(error, "the value", value) from None

    def load(self, text: str, annotation: Any) -> object:
        """Return the value in `text`. Raises `MissingKey`, or another `SerializationError` if it does not fit."""
        try:
            return EncryptedForm(self._keyring, annotation).load(text)
        except Exception as error:
            raise refusal(error, "the value") from None


def reencrypted(stored: str, keyring: Keyring) -> str:
    """The same value under the first key. Raises `MissingKey`, `Fault`, or `ValueError` for a text that is no JSON."""
    if stored.startswith(keyring.header):
        return stored
    if not stored.startswith(ENCRYPTED):
        from_json(stored)  # another serializer's text must stay as it is, for that serializer to read
        return Plaintext(stored, origin=_WAS_PLAIN).encrypted(keyring)
    plaintext = Plaintext.of(stored, keyring)
    return plaintext._replace(origin=plaintext.origin or nonce_of(stored)).encrypted(keyring)


def identity_of(ciphertext: str, keyring: Keyring) -> str:
    """What tells this value from others, and stays when it is re-encrypted. Its hash gives away nothing new."""
    json, _, origin = Plaintext.of(ciphertext, keyring)
    return json if origin == _WAS_PLAIN else origin or nonce_of(ciphertext)
