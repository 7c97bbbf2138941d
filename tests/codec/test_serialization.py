import base64
import dataclasses
import enum
import json
import math
import traceback
from collections import OrderedDict
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from asyncpg.pgproto import pgproto
from pydantic import (
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    RootModel,
    SecretStr,
    computed_field,
    model_validator,
)
from typing_extensions import TypedDict

from bikesched._base.errors import SerializationError, WrongType
from bikesched._codec.serialization import Codecs, JsonSerializer

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2026, 7, 1, 12, tzinfo=UTC)


class Item(BaseModel):
    sku: str
    count: int = 1


class GiftItem(Item):
    note: str


class Box(BaseModel, Generic[T]):
    content: T


class Aliased(BaseModel):
    both: int = Field(alias="Both")
    read: int = Field(validation_alias="readAs")
    written: int = Field(serialization_alias="writtenAs")
    deep: int = Field(validation_alias=AliasPath("outer", 0))


class Swapped(BaseModel):
    a: int = Field(alias="b")
    b: int = Field(alias="a")


class OwnInit(BaseModel):
    user_id: int = Field(alias="userId")

    def __init__(self, **data):
        super().__init__(**data)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    at: datetime
    pair: tuple[int, Decimal]

    @computed_field
    def year(self) -> int:
        return self.at.year


class Derived(BaseModel):
    name: str
    _upper: str = PrivateAttr("")

    @model_validator(mode="after")
    def derive(self):
        self._upper = self.name.upper()
        return self


class Login(BaseModel):
    id: int = 1
    secret: SecretStr

    def __eq__(self, other):
        return self.id == other.id


class Excluded(BaseModel):
    hidden: int = Field(0, exclude=True)


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Patch(BaseModel):
    name: str | None = None
    note: str | None = None
    items: dict[int, Item] = {}
    day: date = Field(default_factory=date.today)


class Sloppy(BaseModel):
    count: int = None


class DatedSloppy(Sloppy):
    day: date = Field(default_factory=date.today)


class Pair(TypedDict):
    a: int
    b: int


class Tree(BaseModel):
    child: "Tree | None" = None


@dataclasses.dataclass(slots=True)
class Reading:
    value: float
    extra: Any = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True, slots=True)
class Stay:
    start: datetime


class Colour(enum.StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int


class Encrypting:
    def dump(self, value, annotation):
        return base64.b64encode(JsonSerializer().dump(value, annotation).encode()).decode()

    def load(self, text, annotation):
        return JsonSerializer().load(base64.b64decode(text).decode(), annotation)


@pytest.fixture(params=[None, Encrypting()], ids=["default", "wrapped"])
def codecs(request):
    return Codecs(request.param, 2**20)


def changed(model, **attributes):
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def nested(wrap, value=None, depth=10_000):
    for _ in range(depth):
        value = wrap(value)
    return value


def cyclic():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (None, None),
        (Any, {"z": [1, 2.0, True, None, "\0é😀"], "a": 10**80, "n": [math.nan, -math.inf]}),
        (Item, Item(sku="a\0b", count=-(10**40))),
        (Aliased, Aliased(Both=1, readAs=2, written=3, outer=[4])),
        (Swapped, Swapped(a=1, b=2)),
        (OwnInit, OwnInit(userId=1)),
        (Strict, Strict(at=NOON.replace(tzinfo=None), pair=(1, Decimal("1.10")))),
        (Derived, Derived(name="x")),
        (Open, Open(z=1, a=[2])),
        (float, math.inf),
        (Box[float | None], Box[float | None](content=math.nan)),
        (Box[Any], Box[Any](content={"x": [math.inf]})),
        (Box[Box[Any]], Box[Box[Any]](content=Box[Any](content=math.nan))),
        (list[Box[Reading]], [Box[Reading](content=Reading(math.nan, -math.inf))]),
        (Decimal, Decimal("0.1000000000000000000000000000000010")),
        (dict[int, tuple[date, timedelta]], {2: (date(2026, 1, 1), timedelta(0, 1, 5)), 1: (date.min, timedelta(-1))}),
        (set[Colour], {Colour.RED}),
        (Point, Point(1, 2)),
        (Sloppy, Sloppy()),
        (dict[str, list[Pair]], {"z": [{"b": 1, "a": 2}], "y": []}),
        (bytes, b"text"),
        (datetime, NOON.astimezone(BERLIN)),
        (time, time(9, 30, tzinfo=BERLIN)),
        (Strict, Strict(at=datetime(2026, 3, 29, 2, 30, tzinfo=BERLIN), pair=(1, Decimal(1)))),
        (dict[int, list[tuple[str, datetime]]], {5: [("a", NOON.astimezone(ZoneInfo("Asia/Tokyo")))], 1: []}),
        (Box[Stay], Box[Stay](content=Stay(NOON.astimezone(BERLIN)))),
        (Item | GiftItem, GiftItem(sku="a", note="b")),
    ],
)
def test_values_arrive_as_sent(codecs, annotation, value):
    codec = codecs.of(annotation)
    text, replayed = codec.round_trip(value, "payload")
    assert repr(codec.load(text, "payload")) == repr(replayed) == repr(value)
    assert b"\0" not in text.encode()


@pytest.mark.parametrize("fold", [0, 1])
def test_a_time_in_a_repeated_hour_keeps_its_instant_and_zone(codecs, fold):
    sent = datetime(2026, 10, 25, 2, 30, tzinfo=BERLIN, fold=fold)
    _, arrived = codecs.of(Box[datetime]).round_trip(Box[datetime](content=sent), "payload")
    assert (arrived.content.isoformat(), arrived.content.tzinfo) == (sent.isoformat(), BERLIN)


def test_fields_that_were_never_set_stay_so(codecs):
    patch = Patch(note=None, items={7: Item(sku="a"), 3: Item(sku="b", count=1)})
    arrived = codecs.of(tuple[Patch]).round_trip((patch,), "payload")[1][0]
    assert (arrived, arrived.model_dump(exclude_unset=True)) == (patch, patch.model_dump(exclude_unset=True))


def test_unset_fields_stay_unset_from_an_untyped_producer_too():
    codecs = Codecs(None, 1000)
    text = codecs.dump_untyped({"patch": Patch(note=None)}, "payload")
    assert codecs.of(dict[str, Patch]).load(text, "payload")["patch"].model_fields_set == {"note"}


def test_an_unset_field_keeps_the_default_that_it_was_sent_with(codecs):
    class Redeployed(Item):
        count: int = 2

    assert codecs.of(Redeployed).load(codecs.of(Item).dump(Item(sku="a"), "payload"), "payload").count == 1


def test_an_untyped_consumer_gets_a_zoned_time_as_plain_json(codecs):
    stay, plain = Stay(NOON.astimezone(BERLIN)), {"start": "2026-07-01T14:00:00+02:00"}
    assert codecs.of(Any).load(codecs.dump_untyped(stay, "payload"), "payload") == plain
    assert codecs.of(Any).load(codecs.dump_untyped([stay], "payload"), "payload") == [plain]


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (float, 3, 3.0),
        (Item, {"sku": "a"}, Item(sku="a")),
        (list[Item], [{"sku": "a", "count": "2"}], [Item(sku="a", count=2)]),
        (OwnInit, {"userId": 1}, OwnInit(userId=1)),
        (Reading, {"value": 1.5}, Reading(1.5)),
        (Colour, "red", Colour.RED),
        (RootModel[list[int]], [1], RootModel[list[int]]([1])),
        (Box[int], Box(content=1), Box[int](content=1)),
    ],
)
def test_equivalent_values_become_the_annotated_type(codecs, annotation, value, expected):
    assert repr(codecs.of(annotation).round_trip(value, "payload")[1]) == repr(expected)


REFUSED = {
    "not None": (None, 0, "only None"),
    "text for int": (int, "5", "type str and would arrive as int"),
    "bool for int": (int, True, "type bool"),
    "int too exact for float": (float, 2**53 + 1, "would arrive as float"),
    "tuple for list": (list[int], (1,), "type tuple"),
    "missing field": (Item, {}, "sku: Field required"),
    "unknown key": (Box[Item], {"content": {"sku": "a", "cuont": 2}}, "['content']['cuont'] would be lost"),
    "constraint": (Annotated[int, Field(gt=0)], 0, "greater than 0"),
    "assigned later": (Item, changed(Item(sku="a"), count="2"), "count is of type str"),
    "default that may change": (DatedSloppy, DatedSloppy(), "count: Input should be a valid integer"),
    "subclass": (list[Item], [GiftItem(sku="a", note="b")], "[0].note would be lost"),
    "secret": (Box[list[Login]], Box[list[Login]](content=[Login(secret="hunter2")]), "content[0].secret is a secret"),
    "secret in a wrong place": (Item, {"sku": ["hunter2"]}, "sku: Input should be a valid string"),
    "excluded": (Excluded, Excluded(hidden=1), "hidden would arrive with another value"),
    "private": (Derived, changed(Derived(name="x"), _upper="y"), "_upper is a private attribute"),
    "not compared": (Reading, Reading(1.0, (1,)), "extra is of type tuple"),
    "extra": (Open, Open(at=NOON), "['at'] is of type datetime"),
    "binary": (Box[bytes], Box[bytes](content=b"\xff"), "content holds bytes"),
    "surrogate": (Any, {"a": ["\ud800"]}, "['a'][0] holds a lone surrogate"),
    "typed surrogate": (str, "\ud800", "lone surrogate"),
    "untyped tuple": (Any, [(1,)], "returns="),
    "untyped datetime": (Any, NOON, "returns="),
    "untyped model": (Any, Item(sku="a"), "returns="),
    "untyped int key": (Any, {1: 2}, "returns="),
    "untyped enum": (Any, [Colour.RED], "returns="),
    "untyped dict subclass": (Any, OrderedDict(a=1), "returns="),
    "reserved key": (Any, {"$notes": [], "value": 1}, "reserved"),
    "object": (Any, [object()], "[0] is of type object"),
    "unknown type": (Encrypting, Encrypting(), "pydantic cannot store"),
    "large": (str, "é" * 2**19, "max_payload"),
    "deep": (Any, nested(lambda inner: [inner]), "nested more than"),
    "just too deep": (Any, nested(lambda inner: [inner], depth=220), "nested more than"),
    "deep model": (Tree, nested(lambda inner: Tree(child=inner), depth=1000), "nested more than"),
    "cyclic": (list, cyclic(), "contains itself"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_value_that_would_change_is_refused_naming_the_part(codecs, case):
    annotation, value, expected = REFUSED[case]
    with pytest.raises(SerializationError, match=r"^payload") as caught:
        codecs.of(annotation).dump(value, "payload")
    assert expected in str(caught.value)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("annotation", "text"), [(Item, '{"sku": 1}'), (Item, "{"), (Any, "{"), (None, "1")])
def test_a_stored_text_that_does_not_fit_is_refused(annotation, text):
    with pytest.raises(SerializationError, match=r"^the result"):
        Codecs(None, 100).of(annotation).load(text, "the result")


def test_json_written_by_others_may_use_aliases():
    assert Codecs(None, 100).of(OwnInit).load('{"userId": 7}', "payload").user_id == 7


def test_codecs_are_cached_without_confusing_annotations(codecs):
    assert codecs.of(list[Item]) is codecs.of(list[Item])
    assert codecs.of(Annotated[int, []]) is codecs.of(Annotated[int, []])
    assert codecs.of(list[UUID | date]) is not codecs.of(list[date | UUID])
    assert codecs.of(Literal[1]) is not codecs.of(Literal[True])
    first, second = (dataclasses.make_dataclass("Twin", ["x"]) for _ in range(2))
    assert codecs.of(list[first]) is not codecs.of(list[second])


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Swapped, Swapped(a=1, b=2)),
        (datetime, NOON),
        (dict[str, list[Reading]], {"a": [Reading(math.inf)]}),
        (list[dict[str, Decimal]], [{"price": Decimal("1.10")}]),
        (list[UUID], [UUID(int=5), pgproto.UUID(UUID(int=6).bytes)]),
        (None, None),
    ],
)
def test_an_untyped_producer_feeds_a_typed_consumer(codecs, annotation, value):
    assert codecs.of(annotation).load(codecs.dump_untyped(value, "payload"), "payload") == value


@pytest.mark.parametrize("case", ["secret", "surrogate", "object", "large", "deep", "cyclic", "untyped int key"])
def test_an_untyped_producer_meets_the_same_refusals(codecs, case):
    _, value, expected = REFUSED[case]
    with pytest.raises(SerializationError) as caught:
        codecs.dump_untyped({"all": value}, "payload")
    assert expected in str(caught.value)


def test_a_users_serializer_gets_the_same_checks():
    class Lossy(JsonSerializer):
        def dump(self, value, annotation):
            return json.dumps(value) if value else b"bytes"

    codec = Codecs(Lossy(), 100).of(Any)
    with pytest.raises(SerializationError, match="type tuple"):
        codec.dump((1,), "payload")
    with pytest.raises(SerializationError, match="must return a str"):
        codec.dump(0, "payload")
    with pytest.raises(WrongType, match="serializer"):
        Codecs(Lossy, 100)


def test_a_bare_number_reaches_a_decimal_with_all_its_digits():
    """As `to_json` writes a numeric column, and as people type one."""
    text = '[-1.000000000000000001, 0.33333333333333333333, "\\" 1.00000000000000000001"]'
    loaded = JsonSerializer().load(text, tuple[Decimal, float, str])
    assert loaded == (Decimal("-1.000000000000000001"), 1 / 3, '" 1.00000000000000000001')
