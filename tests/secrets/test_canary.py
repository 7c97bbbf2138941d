"""A value that is put everywhere shows in no dump, log, trace or metric, and to every reader who has the serializer."""

import base64
import logging
import time

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, generate_latest

from bikesched import Encrypted, Job, JobCancelled, JobFailed, JsonSerializer, MissingKey
from bikesched.contrib import opentelemetry, prometheus
from tests.secrets.everything import assert_all_is_readable, decline, fill
from tests.secrets.support import CANARY, OLD, OLD_ID, dump_of, tables_with
from tests.support.nodes import ONCE, reaches


class Scrambling(JsonSerializer):
    def dump(self, value, annotation):
        return base64.b64encode(super().dump(value, annotation).encode()).decode()

    def load(self, text, annotation):
        return super().load(base64.b64decode(text).decode(), annotation)


@pytest.mark.parametrize("serializer", [Encrypted(OLD), Scrambling()], ids=["encrypted", "own"])
async def test_the_canary_shows_only_to_those_with_the_serializer(make_node, db, dsn, caplog, serializer):
    caplog.set_level(logging.DEBUG)
    spans, provider, registry = InMemorySpanExporter(), TracerProvider(), CollectorRegistry()
    provider.add_span_processor(SimpleSpanProcessor(spans))

    def instrument(node):
        opentelemetry.instrument(node, provider)
        prometheus.instrument(node, registry)
        node.observe(lambda record: getattr(record, "exception", None) and int(str(record.exception)))

    jobs = await fill(make_node, instrument, serializer=serializer)
    await assert_all_is_readable(jobs.node, jobs)
    outputs = {
        "dump": await dump_of(db, dsn),
        "log": caplog.text,
        "traces": "".join(span.to_json() for span in spans.get_finished_spans()),
        "metrics": generate_latest(registry).decode(),
        "health": str(await jobs.node.health()),
    }
    assert tables_with(CANARY, outputs["dump"]) == set()
    assert [name for name, text in outputs.items() if CANARY in text] == []
    assert all("ValueError" in outputs[name] for name in ("dump", "log", "traces"))
    assert "observer" in outputs["log"]
    assert "saga" in outputs["metrics"]


async def test_errors_are_grouped_and_filtered_by_type_and_step(make_node, producer):
    node = make_node(serializer=Encrypted(OLD))

    async def refuse(word):
        raise (KeyError if word == "unknown" else ValueError)(word)

    @node.handler("pay", retry=ONCE)
    async def pay(job: Job[tuple[str, str]]) -> None:
        await job.step(job.payload[0], refuse, job.payload[1])

    await node.start()
    payloads = [("charge", "stolen"), ("charge", "expired"), ("charge", "unknown"), ("refund", "stolen")]
    for handle in await node.schedule_many("pay", payloads):
        await reaches(handle, "failed")
    groups = await producer.admin.failures()
    assert {group.example.partition(" [")[0]: group.count for group in groups} == {
        "StepFailed: step 'charge' failed: ValueError": 2,
        "StepFailed: step 'charge' failed: KeyError": 1,
        "StepFailed: step 'refund' failed: ValueError": 1,
    }
    found = {text: len((await node.admin.jobs(error=text)).items) for text in ("charge", "keyerror", "stolen", OLD_ID)}
    assert found == {"charge": 3, "keyerror": 1, "stolen": 0, OLD_ID: 0}
    assert await node.admin.retry(error_group=max(groups, key=lambda group: group.count).error_group) == 2


async def test_a_reader_without_the_key_is_told_which_it_lacks(make_node, producer):
    node = make_node(serializer=Encrypted(OLD))
    node.handler("fail", retry=ONCE)(decline)

    @node.handler("echo")
    async def echo(job: Job[str]) -> str:
        await job.progress(1, 1, CANARY)
        return job.payload

    await node.start()
    failed, echoed, cancelled = [await node.schedule(name, CANARY) for name in ("fail", "echo", "nobody")]
    await cancelled.cancel(CANARY)
    note = f"[encrypted with the key {OLD_ID}]"
    with pytest.raises(JobFailed) as failure:
        await producer.job(failed.id).result(30)
    with pytest.raises(JobCancelled) as cancel:
        await producer.job(cancelled.id).result(30)
    with pytest.raises(MissingKey, match=f"the job's result is encrypted with the key {OLD_ID}"):
        await producer.job(echoed.id).result(30)
    detail = await producer.admin.job(echoed.id)
    assert (failure.value.error.type, failure.value.error.message, cancel.value.reason) == ("ValueError", note, note)
    assert (detail.payload, detail.result, detail.info.progress.message) == (note, note, note)


async def test_the_stall_log_has_places_and_no_source(make_node, caplog):
    node = make_node(serializer=Encrypted(OLD), node_timeout=1, stall_timeout=None)

    @node.handler("block")
    async def block(job: Job[None]) -> None:
        deadline = time.monotonic() + 20
        while "has been blocked" not in caplog.text and time.monotonic() < deadline and "canary-4111": time.sleep(0.05)  # noqa: E701  # fmt: skip

    await node.start()
    await (await node.schedule("block")).result(30)
    assert "in block" in caplog.text
    assert CANARY not in caplog.text
