"""Awkward values on their whole way through the database. The rules themselves are tested in tests/codec."""

import asyncio
import base64
import math
from datetime import datetime
from decimal import Decimal
from functools import reduce
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, SecretStr

from bikesched import Job, JobFailed, JsonSerializer, PermanentError, SerializationError

AWKWARD = {"z": "nul \0 😀 \\u0000 '; --", "a": [math.nan, -math.inf, 10**40], "big": "x" * 2**20}
DEEP = reduce(lambda inner, _: [inner], range(10_000), [])


class Invoice(BaseModel):
    number: int = Field(alias="No")
    total: Decimal
    due: datetime
    attachment: bytes = b"text"


class Login(BaseModel):
    password: SecretStr


async def echo(job):
    return job.payload


async def test_payloads_and_results_arrive_as_sent(node):
    @node.handler("invoice")
    async def pass_on(job: Job[Invoice]) -> Invoice:
        return job.payload

    invoice = Invoice(No=1, total=Decimal("1.10"), due=datetime(2030, 7, 1, tzinfo=ZoneInfo("Europe/Berlin")))
    for job, value in [(pass_on, invoice), (node.handler("echo")(echo), AWKWARD)]:
        assert repr(await (await node.schedule(job, value)).result(20)) == repr(value)


async def test_what_cannot_arrive_as_sent_is_refused_at_the_call(make_node, db):
    refused = {
        "surrogate": ["\ud800"],
        "nested": DEEP,
        "password": Login(password="hunter2"),
        "attachment": Invoice(No=1, total=1, due="2030-01-01T00:00Z", attachment=b"\xff"),
        "max_payload": "x" * 2**20,
    }
    async with make_node(max_payload=2**20) as node:
        for message, payload in refused.items():
            with pytest.raises(SerializationError, match=message):
                await node.schedule("job", payload)
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 0


async def test_an_outcome_is_always_recorded_and_spares_its_neighbours(make_node):
    class Unprintable(PermanentError):
        def __str__(self):
            raise RuntimeError

    outcomes = {
        "lone surrogate": "\ud800",
        "nested": DEEP,
        "max_payload": "x" * 2**20,
        "type object": object(),
        r"a\\x00b\\ud800": PermanentError("a\0b\ud800"),
        "truncated": PermanentError("x" * 10**7),
        "Unprintable": Unprintable(),
    }
    node = make_node(max_payload=2**20)

    @node.handler("end")
    async def end(job):
        if isinstance(outcome := outcomes.get(job.payload, job.payload), Exception):
            raise outcome
        return outcome

    await node.start()
    first, *failing, last = await node.schedule_many(end, ["first", *outcomes, "last"])
    for message, handle in zip(outcomes, failing, strict=True):
        with pytest.raises(JobFailed, match=message) as caught:
            await handle.result(20)
        assert len(caught.value.error.message + caught.value.error.traceback) < 40_000
    assert await asyncio.gather(first.result(20), last.result(20)) == ["first", "last"]


async def test_a_payload_that_does_not_fit_the_handler_fails_at_once(node, make_node):
    @node.handler("invoice")
    async def invoice(job: Job[Invoice]) -> None: ...

    async with make_node(work=False) as untyped_producer:
        handle = await untyped_producer.schedule("invoice", {"No": 1})
        with pytest.raises(JobFailed, match="total"):
            await handle.result(20)
        assert (await handle.info()).attempt == 1


async def test_a_serializer_decides_what_is_stored(make_node, db):
    class Encoded(JsonSerializer):
        def dump(self, value, annotation):
            return base64.b64encode(super().dump(value, annotation).encode()).decode()

        def load(self, text, annotation):
            return super().load(base64.b64decode(text).decode(), annotation)

    async with make_node(serializer=Encoded()) as node:
        assert await (await node.schedule(node.handler("echo")(echo), "hi")).result(20) == "hi"
    assert tuple(await db.fetchrow("SELECT payload, result FROM bikesched_jobs")) == ("ImhpIg==", "ImhpIg==")


async def test_a_string_that_is_far_too_long_is_refused_without_being_written(make_node, monkeypatch):
    async with make_node(max_payload=2**20) as node:
        monkeypatch.delattr("bikesched._codec.json_forms.to_json")
        with pytest.raises(SerializationError, match="at least 2,097,154 bytes, more than max_payload"):
            await node.schedule("job", "x" * 2**21)
