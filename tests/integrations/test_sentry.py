"""The recipe in the docs, with the real SDK."""

import re

import pytest
import sentry_sdk
from sentry_sdk.transport import Transport

from bikesched import JobFailed, RunEnded
from tests.support.nodes import QUICK
from tests.support.processes import PROJECT
from tests.support.waiting import until


@pytest.fixture
def events():
    captured = []

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            captured.extend(filter(None, [envelope.get_event()]))

    client = sentry_sdk.Client(transport=InMemory(), default_integrations=False)
    sentry_sdk.get_global_scope().set_client(client)
    yield captured
    client.close()
    sentry_sdk.get_global_scope().set_client(None)


async def test_each_failure_is_reported_once_with_its_frames_and_a_suspension_never(node, events):
    blocks = re.findall(r"```python\n(.*?)```", (PROJECT / "docs/observability.md").read_text("utf-8"), re.DOTALL)
    exec(next(block for block in blocks if "report_to_sentry" in block), {"bikesched": node})
    records = []
    node.observe(records.append)

    async def charge():
        raise OSError("declined")

    @node.handler("order", retry=QUICK)
    async def order(job):
        await job.sleep("rest", 0.2)
        if job.attempt == 1:
            raise KeyError("first")
        await job.step("charge", charge)

    handle = await node.schedule(order)
    with pytest.raises(JobFailed):
        await handle.result(20)
    await until(lambda: any(isinstance(record, RunEnded) and record.outcome == "failed" for record in records))
    errors = [event["exception"]["values"][-1] for event in events]
    assert [error["type"] for error in errors] == ["KeyError", "OSError", "OSError", "OSError"]
    assert errors[1]["stacktrace"]["frames"][-1]["function"] == "charge"
    assert {event["tags"]["job_id"] for event in events} == {str(handle.id)}
