import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from bikesched import FixedRate, Retry, current_step
from bikesched.contrib.opentelemetry import instrument
from tests.support.nodes import QUICK, reaches
from tests.support.waiting import until


class Traces:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def all(self):
        return self._exporter.get_finished_spans()

    def parents(self, name):
        names = {span.context.span_id: span.name for span in self.all()}
        return {span.parent and names[span.parent.span_id] for span in self.all() if span.name == name}

    def ended(self, name, outcome):
        return [s for s in self.all() if s.name == name and s.attributes.get("bikesched.outcome") == outcome]

    def errors(self):
        return [span.name for span in self.all() if span.status.status_code is StatusCode.ERROR or span.events]


@pytest.fixture
def traces(node):
    instrument(node, (traces := Traces()).provider)
    return traces


async def test_one_trace_from_the_request_through_steps_retries_waits_and_children(node, make_node, traces):
    def charge():
        with traces.span("http"):
            pass
        if current_step().attempt == 1:
            raise OSError("once")

    @node.handler("child")
    async def child(job): ...

    @node.handler("order", retry=QUICK)
    async def order(job):
        await job.step("charge", charge)
        await job.sleep("rest", 0.2)
        await job.call("ship", child, None)

    web = make_node(work=False)
    instrument(web, traces.provider)
    await web.start()
    with traces.span("request"):
        await web.schedule("order")
    await until(lambda: traces.ended("run order", "succeeded") and traces.ended("run child", "succeeded"))

    assert len({span.context.trace_id for span in traces.all()}) == 1
    chain = {
        "schedule order": "request",
        "run order": "schedule order",
        "step charge": "run order",
        "http": "step charge",
        "schedule child": "run order",
        "run child": "schedule child",
    }
    assert {name: traces.parents(name) for name in chain} == {name: {parent} for name, parent in chain.items()}
    assert traces.ended("run order", "suspended")
    assert traces.errors() == ["step charge"]


async def test_a_timeout_is_an_error_and_a_cancel_or_a_postponement_is_not(node, traces):
    @node.handler("slow", retry=Retry(attempts=1))
    async def slow(job):
        await asyncio.Event().wait()

    @node.handler("later")
    async def later(job):
        await job.step("ask", job.postpone, 3600)

    await node.schedule(later)
    await node.schedule(slow, run_timeout=0.05)
    await reaches(cancelled := await node.schedule(slow), "running")
    await cancelled.cancel()
    await until(lambda: traces.ended("run slow", "cancelled") and traces.ended("run later", "postponed"))
    [failed] = await until(lambda: traces.ended("run slow", "failed"))
    assert failed.attributes["error.type"] == "TimeoutError"
    assert traces.errors() == ["run slow"]


async def test_each_occurrence_is_a_trace_of_its_own(node, traces):
    @node.handler("tick")
    async def tick(job): ...

    await node.recurring("tick").set(tick, FixedRate(0.05), limit=2, missed="all")
    await until(lambda: len(traces.ended("run tick", "succeeded")) == 2)
    assert len({span.context.trace_id for span in traces.ended("run tick", "succeeded")}) == 2


async def test_metadata_that_is_no_trace_context_harms_no_job(node, db, traces):
    @node.handler("plain")
    async def plain(job): ...

    await db.execute("""SELECT bikesched_schedule('plain', metadata => '{"traceparent": 5, "baggage": "="}')""")
    [span] = await until(lambda: traces.ended("run plain", "succeeded"))
    assert span.parent is None
