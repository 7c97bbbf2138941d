"""From Python 3.14, annotations are evaluated when read, so they may name types imported under TYPE_CHECKING."""

import functools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

from bikesched import Bikesched, InvalidArgument, Job, PermanentError
from bikesched._codec.annotations import first_parameter_annotation, result_annotation

if TYPE_CHECKING:
    from decimal import Decimal

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at definition")


@dataclass
class Order:
    cents: int


def test_one_unknown_name_hides_no_other_annotation():
    def plain(order: Order, rate: Decimal = 1) -> Order: ...
    def unknown_attribute(order: Order, rate: sys.OnlyInStubs = 1) -> Order: ...
    def generic_in_stubs(order: Order, rate: int[str] = 1) -> Order: ...

    class Service:
        def __call__(self, order: Order, rate: Decimal = 1) -> Order: ...

    wrapped = functools.wraps(plain)(lambda *args: None)
    partial = functools.partial(plain, rate=2)
    for function in (plain, unknown_attribute, generic_in_stubs, Service(), Service().__call__, wrapped, partial):
        assert (first_parameter_annotation(function), result_annotation(function)) == (Order, Order)


def test_an_unknown_result_type_is_any_and_an_unknown_payload_type_is_refused():
    async def bare(job: Job[Decimal]) -> Decimal: ...
    async def nested(job: Job[list[Decimal]]) -> list[Decimal]: ...

    for function in (bare, nested):
        assert result_annotation(function) is Any
        with pytest.raises(InvalidArgument, match=r"Decimal.*not under TYPE_CHECKING"):
            Bikesched().handler("refused")(function)


async def test_every_kind_of_callback_runs(dsn, bikesched_harness):
    bikesched = Bikesched()
    seen = []

    def double(order: Order, rate: Decimal) -> Order:
        return Order(order.cents * rate)

    @bikesched.middleware
    async def around(job: Decimal, call_next: Decimal) -> Decimal:
        seen.append("middleware")
        return await call_next()

    @bikesched.handler("charge")
    async def charge(job: Job[Order], rate: Decimal = 2) -> Decimal:
        seen.append(await job.step("double", double, job.payload, rate))
        raise PermanentError("declined")

    @bikesched.on_failure("charge")
    async def report(job: Job[Order], error: Decimal) -> None:
        seen.append("failure handler")

    harness = await bikesched_harness(bikesched, dsn=dsn)
    await bikesched.schedule(charge, Order(21))
    await harness.settle()
    assert seen[:2] == ["middleware", Order(42)]
    assert seen[-1] == "failure handler"
