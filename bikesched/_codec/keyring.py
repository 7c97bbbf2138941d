"""The keys of `Encrypted`, and the form of a ciphertext: `$bk1:<key id>:<nonce, ciphertext and tag in base64>`.

The cipher is AES-256-GCM-SIV. With plain GCM, random nonces would wear a key out after four billion values.
"""

from __future__ import annotations

import os
import re
from base64 import urlsafe_b64decode
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable, Mapping, Set
from hashlib import sha256

from pydantic import SecretBytes, SecretStr

from bikesched._base.errors import InvalidArgument, MissingExtra, MissingKey, WrongType
from bikesched._codec.differences import Fault

Key = str | bytes | SecretStr | SecretBytes

ENCRYPTED = "$bk1:"  # functions/secrets.sql spells this too. No JSON begins with it
HEADER_LENGTH = len(ENCRYPTED) + 9

_NONCE_BYTES = 12
_NONCE_CHARACTERS = 16
_KEY = re.compile(r"[-_+/A-Za-z0-9]{43}=?")
_HOW_TO_MAKE = "A key is 32 bytes in URL-safe base64, as Encrypted.generate_key() gives"


def key_id_of(ciphertext: str) -> str:
    return ciphertext[len(ENCRYPTED) : HEADER_LENGTH - 1]


def nonce_of(ciphertext: str) -> str:
    return ciphertext[HEADER_LENGTH : HEADER_LENGTH + _NONCE_CHARACTERS]


class Keyring:
    """Encrypts with the first key, and decrypts with any.

    Attributes:
        header: How every ciphertext of the first key begins.
    """

    def __init__(self, keys: object) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
        except ImportError:
            raise MissingExtra("Encrypted", "encryption") from None
        self._damaged = InvalidTag, ValueError
        self._ciphers = {_header(key): AESGCMSIV(key) for key in _decoded(keys)}
        self.header, first = next(iter(self._ciphers.items()))
        self._encrypt, self._header_bytes = first.encrypt, self.header.encode()

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(map(key_id_of, self._ciphers))

    def has_key_of(self, ciphertext: str) -> bool:
        return ciphertext[:HEADER_LENGTH] in self._ciphers

    def encrypt(self, plaintext: str) -> str:
        nonce = os.urandom(_NONCE_BYTES)
        data = nonce + self._encrypt(nonce, plaintext.encode(), self._header_bytes)
        return self.header + b2a_base64(data, newline=False).decode()

    def decrypt(self, ciphertext: str) -> str:
        header = ciphertext[:HEADER_LENGTH]
        if (cipher := self._ciphers.get(header)) is None:
            raise MissingKey(key_id_of(ciphertext))
        try:
            data = a2b_base64(ciphertext[HEADER_LENGTH:])
            return cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], header.encode()).decode()
        except self._damaged:
            raise Fault("cannot be decrypted: it was cut short or changed after it was stored") from None


def _header(key: bytes) -> str:
    return f"{ENCRYPTED}{sha256(b'bikesched key id ' + key).hexdigest()[:8]}:"


def _decoded(keys: object) -> list[bytes]:
    """No error quotes a key, since a mistyped one is nearly the real one."""
    if isinstance(keys, Key):
        keys = [keys]
    if not isinstance(keys, Iterable) or isinstance(keys, Set | Mapping):
        raise WrongType(f"keys must be a key or a list of keys, the newest first, not {type(keys).__name__}")
    texts = [text for given in keys for text in _text_of(given).replace(",", " ").split() or [""]]
    if not texts:
        raise InvalidArgument(f"keys is empty. {_HOW_TO_MAKE}")
    for number, text in enumerate(texts, 1):
        if not _KEY.fullmatch(text):
            problem = "is not base64" if len(text) in (43, 44) else f"has {len(text)} characters instead of 44"
            raise InvalidArgument(f"key {number} of {len(texts)} {problem}. {_HOW_TO_MAKE}")
    return [urlsafe_b64decode(text[:43] + "=") for text in texts]


def _text_of(key: object) -> str:
    if isinstance(key, SecretStr | SecretBytes):
        key = key.get_secret_value()
    if not isinstance(key, str | bytes):
        raise WrongType(f"a key must be a str, bytes or a SecretStr, not {type(key).__name__}")
    return key if isinstance(key, str) else key.decode("latin-1")
