"""Any exception is recorded and judged as itself, however odd its class."""

import asyncio
from dataclasses import dataclass, replace

import pytest
from opentelemetry.sdk.trace import TracerProvider

from bikesched import StepFailed
from bikesched.contrib.opentelemetry import instrument
from tests.steps.helpers import declare, error_of
from tests.support.nodes import QUICK


class Final(Exception):
    """The retry policy gives up on it, so a second attempt shows that it was taken for something else."""


def broken(*_):
    raise SystemExit("the exception's own code ran")


def failing(*_):
    raise RuntimeError("the exception's own code ran")


@dataclass(frozen=True)
class Frozen(Final):
    code: int = 0


class Text(str):
    __len__ = replace = __format__ = failing


def odd(name, **members):
    return type(name, (Final,), members)


def cycle():
    first, second = Final(), Final()
    first.__cause__, second.__cause__ = second, first
    return first


def caused():
    error = Final()
    error.__cause__ = odd("Cause", __getattr__=failing)()
    return error


def deep_group():
    error = Final()
    for _ in range(1500):
        error = ExceptionGroup("deep", [error])
    return error


METHODS = ["__getattr__", "__getattribute__", "__setattr__", "__str__", "__repr__", "__bool__", "__eq__", "__hash__"]
ATTRIBUTES = ["__class__", "__dict__", "__notes__", "__cause__", "__context__", "__traceback__", "args"]
ODD = {
    **{name: odd(name, **{name: failing}) for name in METHODS},
    **{name: odd(name, **{name: property(failing)}) for name in ATTRIBUTES},
    "Exits": odd("Exits", __str__=broken),
    "Liar": odd("Liar", __class__=asyncio.CancelledError),
    "Texty": odd("Texty", __str__=lambda _: Text("text")),
    "Frozen": Frozen,
    "Final cycle": cycle,
    "Final caused": caused,
    "Final deep": deep_group,
    "Frozen grouped": lambda: type("Group", (ExceptionGroup,), {"exceptions": property(failing)})("g", [Frozen()]),
}


@pytest.mark.parametrize("traced", [False, True], ids=["plain", "traced"])
async def test_it_is_recorded_and_judged_as_itself(node, traced):
    if traced:
        instrument(node, TracerProvider())
        node.observe(lambda record: str(getattr(record, "exception", "")))
    calls = []

    async def handler(job):
        name, place = job.payload

        def plain(*_):
            calls.append(job.payload)
            raise ODD[name]()

        async def fn(*_):
            plain()

        try:
            match place:
                case "handler":
                    plain()
                case "thread":
                    await job.step("s", plain)
                case "step":
                    await job.step("s", fn)
                case "timed":
                    await job.step("s", fn, timeout=60, compensate=print)
                case "transaction":
                    await job.transaction("s", fn)
        except StepFailed as failure:
            return failure.error.type

    declare(node, handler, retry=replace(QUICK, give_up_on=Final))
    cases = [[name, place] for name in ODD for place in ("handler", "thread", "step", "timed", "transaction")]
    handles = [await node.schedule("handler", case) for case in cases]
    for (name, place), handle in zip(cases, handles, strict=True):
        recorded = (await error_of(handle)).type if place == "handler" else await handle.result(30)
        assert (recorded, place) == (name.split()[0], place)
    assert sorted(calls) == sorted(cases)
