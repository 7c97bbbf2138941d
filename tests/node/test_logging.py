import logging

from bikesched import LogFilter, PermanentError
from tests.support.nodes import reaches


async def test_the_filter_puts_node_job_and_step_on_any_record_made_in_a_handler(make_node, caplog, monkeypatch):
    node, log = make_node(node_name="web-1"), logging.getLogger("shop.mail")
    monkeypatch.setattr(caplog.handler, "filters", [LogFilter()])

    @node.handler("send")
    async def send(job):
        log.warning("in the handler")
        await job.step("deliver", log.warning, "in a step's thread")

    await node.start()
    handle = await node.schedule(send)
    await handle.result(20)
    log.warning("outside")
    assert [(record.node, record.job_id, record.job_name, record.step) for record in caplog.records] == [
        ("web-1", str(handle.id), "send", None),
        ("web-1", str(handle.id), "send", "deliver"),
        (None, None, None, None),
    ]


async def test_a_failure_is_logged_with_its_job_and_without_its_payload(node, caplog):
    @node.handler("charge")
    async def charge(job):
        raise PermanentError("declined")

    handle = await node.schedule(charge, {"card": "4242-4242"})
    await reaches(handle, "failed")
    await node.stop()
    [record] = caplog.records
    assert (record.name, record.levelname) == ("bikesched", "ERROR")
    assert str(handle.id) in record.message
    assert "declined" in record.message
    assert "4242-4242" not in record.message
