"""What admin, the command line, the UI and Prometheus show of limits."""

import asyncio
import json

import httpx
import pytest
from prometheus_client import CollectorRegistry

from bikesched import InvalidArgument, Limit, Rate, RetryAfter
from bikesched.contrib.prometheus import QueueCollector
from bikesched.web import Access, admin_app
from tests.support.nodes import reaches

MODEL = Limit("<model>", rate=Rate(100, per=3600), concurrency=3)


async def _viewer(request):
    return Access("viewer")


async def test_each_face_shows_use_pause_and_waiters_and_an_operator_can_end_the_pause(node, dsn, spawn):
    async def call(cost) -> None:
        if cost == 60:
            raise RetryAfter(3600, pause=MODEL.of("eu"))

    @node.handler("ask", rate=Rate(50, per=3600))
    async def ask(job):
        await job.step("call", call, job.payload, limits={MODEL.of("eu"): job.payload})

    await reaches(await node.schedule(ask, 60), "waiting")
    await reaches(waiter := await node.schedule(ask, 7), "waiting")

    limit, handler = await node.admin.limits()
    assert (limit.name, limit.key, limit.used, limit.running, limit.waiting) == ("<model>", "eu", 60, 0, 1)
    assert [(each.job_id, each.name, each.step, each.cost) for each in limit.waiters] == [(waiter.id, "ask", "call", 7)]
    assert 3500 < (limit.paused_until - await node.admin.now()).total_seconds() < 3601
    assert (handler.kind, handler.name, handler.used, handler.rate_count) == ("handler", "ask", 2, 50)
    assert [(wait.kind, wait.limit) for wait in (await node.admin.job(waiter.id)).waits] == [("limit", "<model>")]

    registry = CollectorRegistry()
    registry.register(QueueCollector(node))
    samples = await asyncio.to_thread(lambda: [sample for family in registry.collect() for sample in family.samples])
    gauges = {sample.name: sample.value for sample in samples if sample.labels.get("name") == "<model>"}
    assert [gauges[f"bikesched_limit_{name}"] for name in ("rate_used", "rate", "waiting", "paused")] == [60, 100, 1, 1]

    transport = httpx.ASGITransport(admin_app(node, auth=_viewer))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        page, job_page = (await client.get("/queues")).text, (await client.get(f"/jobs/{waiter.id}")).text
    assert all(text in page for text in ("&lt;model&gt;", "60 of 100", "paused", f"jobs/{waiter.id}"))
    assert "waits for the limit <code>&lt;model&gt;</code>" in job_page

    listing = spawn("bikesched", "limits", "list", "<model>", "--dsn", dsn, env={"COLUMNS": "200"})
    assert await listing.wait(60) == 0 and "60 of 100" in listing.output and str(waiter.id) in listing.output
    resuming = spawn("bikesched", "limits", "resume", "<model>", "--key", "eu", "--json", "--dsn", dsn)
    assert await resuming.wait(60) == 0 and json.loads(resuming.output)["resumed"]
    await waiter.result(20)
    assert [entry.subject for entry in (await node.admin.audit(kind="limit")).items] == ["<model>"]


async def test_resuming_a_limit_that_does_not_exist_is_refused(make_node, dsn, spawn):
    known = Limit("never paused", concurrency=1)
    resuming = spawn("bikesched", "limits", "resume", "never pawsed", "--dsn", dsn)
    async with make_node() as node:
        assert await node.admin.resume_limit(known.name, key="unused") is False
        assert await node.admin.resume_limit(Limit("declared after the start", concurrency=1)) is False
        with pytest.raises(InvalidArgument, match="no limit is named 'never pawsed'"):
            await node.admin.resume_limit("never pawsed")
    assert await resuming.wait(60) == 2 and "no limit is named 'never pawsed'" in resuming.output
