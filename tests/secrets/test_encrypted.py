"""The serializer by itself: its keys, and what it stores."""

import sys
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, Secret, SecretBytes, SecretStr

from bikesched import Encrypted, InvalidArgument, JsonSerializer, MissingExtra, MissingKey, SerializationError
from bikesched._codec.serialization import Codecs
from tests.secrets.support import CANARY, NEW, OLD, OLD_ID, Login

KEY = "-_" * 21 + "A="


@pytest.mark.parametrize(
    "spelling",
    [
        f"{KEY}\n", f" {KEY}\r\n", KEY[:-1], KEY.encode(), SecretStr(KEY), SecretBytes(f"{KEY}\n".encode()), [KEY],
        (KEY, OLD), f"{KEY},{OLD}", f"{KEY}, {OLD},", [KEY, KEY], KEY.replace("-", "+").replace("_", "/"),
    ],
    ids=lambda spelling: type(spelling).__name__,
)  # fmt: skip
def test_ordinary_spellings_are_the_same_key(spelling):
    assert Encrypted(KEY).load(Encrypted(spelling).dump(1, int), int) == 1


@pytest.mark.parametrize(
    "keys",
    [KEY[:-4], KEY + KEY, f"{KEY[:-2]}!=", f"é{KEY[1:]}", [OLD, KEY[1:-1]], [OLD, ""], "", [], None, [None], {KEY}],
)
def test_a_malformed_key_is_refused_and_not_quoted(keys):
    with pytest.raises(InvalidArgument, match="key") as raised:
        Encrypted(keys)
    assert "-_-_" not in str(raised.value)
    assert raised.value.__context__ is None


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(MissingExtra, match=r"bikesched\[encryption\]"):
        Encrypted(KEY)


def test_it_writes_with_the_first_key_and_reads_with_any():
    old, both = Encrypted(OLD), Encrypted([NEW, OLD])
    assert old.dump(CANARY, str) != old.dump(CANARY, str)
    assert both.load(old.dump(CANARY, str), str) == both.load(JsonSerializer().dump(CANARY, str), str) == CANARY
    assert Encrypted(NEW).load(both.dump(CANARY, str), str) == CANARY
    with pytest.raises(MissingKey, match=OLD_ID):
        Encrypted(NEW).load(old.dump(CANARY, str), str)
    assert OLD not in repr(both)


def test_a_changed_ciphertext_is_refused():
    text = Encrypted(OLD).dump(CANARY, str)
    for damaged in (text[:-8], text[:16], text[:40] + ("B" if text[40] == "A" else "A") + text[41:]):
        with pytest.raises(SerializationError, match="cannot be decrypted"):
            Encrypted(OLD).load(damaged, str)


@dataclass
class Vault:
    logins: dict[int, list[Login]]
    opened: datetime


class Card(BaseModel):
    number: Annotated[SecretStr, Field(min_length=11, alias="Number")]
    pin: Secret[int]
    raw: SecretBytes | None = None


LOGIN = Login(user="ada", password=CANARY)
VAULT = Vault({1: [LOGIN]}, datetime(2027, 1, 1, tzinfo=ZoneInfo("Europe/Oslo")))


@pytest.mark.parametrize("value", [SecretStr(CANARY), LOGIN, VAULT, Card(Number=CANARY, pin=4111, raw=CANARY.encode())])
def test_secrets_arrive_and_are_shown_masked(value):
    codecs = Codecs(Encrypted(OLD), 1000)
    in_dict = codecs.dump_untyped({"it": value}, "it")
    assert codecs.of(dict[str, type(value)]).load(in_dict, "it") == {"it": value}
    for text in (codecs.of(type(value)).dump(value, "it"), codecs.dump_untyped(value, "it")):
        assert repr(arrived := codecs.of(type(value)).load(text, "it")) == repr(value)
        assert arrived == value
        assert CANARY in str(codecs.of(Any).load(text, "it"))
        assert "**********" in codecs.shown(text)
        assert "4111" not in codecs.shown(text) + codecs.shown(in_dict)


def test_max_payload_counts_the_json():
    codec = Codecs(Encrypted(OLD), 100).of(str)
    assert len(codec.dump("x" * 98, "it")) > 100
    with pytest.raises(SerializationError, match="max_payload"):
        codec.dump("x" * 99, "it")
