import functools
import gc
import weakref
from collections.abc import Awaitable, Coroutine
from dataclasses import dataclass
from types import NoneType
from typing import Annotated, Any, Self, TypeVar
from unittest.mock import AsyncMock, Mock

import pytest

from bikesched._base.errors import InvalidArgument
from bikesched._codec.annotations import first_parameter_annotation, is_async, result_annotation

T = TypeVar("T")


@dataclass
class Order:
    async def __call__(self, job: "list[Order]") -> "int": ...

    def total(self, job: int) -> float: ...

    @classmethod
    def make(cls) -> Self: ...


async def fetch(client: "NotImported", job: "list[Order]") -> "Order": ...  # noqa: F821


@functools.wraps(fetch)
def wrapped(*args):
    return fetch(*args)


def returning(annotation):
    def fn() -> annotation: ...

    return fn


@pytest.mark.parametrize(
    ("fn", "annotation", "awaited"),
    [
        (fetch, Order, True),
        (functools.partial(fetch, 1), Order, True),
        (wrapped, Order, False),
        (functools.cache(returning(int)), int, False),
        (Order, Order, False),
        (Order(), int, True),
        (functools.partial(Order()), int, True),
        (Order().total, float, False),
        (Order.make, Order, False),
        (lambda: 1, Any, False),
        (len, Any, False),
        (AsyncMock(), Any, True),
        (Mock(), Any, False),
        (returning(None), NoneType, False),
        (returning(Annotated[int, "unit"]), Annotated[int, "unit"], False),
        (returning(Awaitable["Order"]), Order, False),
        (returning(Coroutine[Any, Any, int]), int, False),
        (returning(T), Any, False),
        (returning(list[T]), list[Any], False),
        (returning("NotImported"), Any, False),
    ],
)
def test_what_a_callable_gives(fn, annotation, awaited):
    assert result_annotation(fn) == result_annotation(fn) == annotation
    assert is_async(fn) is awaited


def test_closures_from_one_definition_keep_their_own_types_and_are_not_kept_alive():
    def loader(model):
        def load() -> "model":
            return model()

        return load

    assert [result_annotation(loader(model)) for model in (int, Order)] == [int, Order]
    closure = returning(int)
    result_annotation(closure)
    reference = weakref.ref(closure)
    del closure
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("fn", "annotation"),
    [(Order(), list[Order]), (Order().total, int), (functools.partial(wrapped, 1), list[Order]), (lambda job: 1, Any)],
)
def test_the_first_parameter(fn, annotation):
    assert first_parameter_annotation(fn) == annotation


def test_an_unresolvable_first_parameter_says_why():
    with pytest.raises(InvalidArgument, match=r"fetch's parameter 'client'.*NotImported"):
        first_parameter_annotation(fetch)
