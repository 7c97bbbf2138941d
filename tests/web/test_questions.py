"""What an operator asks is answered within two clicks of the overview."""

import asyncio
from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid4

import httpx
import pytest
from pydantic import BaseModel, Field

from bikesched import Cron, Job, PermanentError
from bikesched.web import admin_app
from tests.support.nodes import reaches
from tests.support.waiting import until
from tests.web.conftest import Client, anybody, links, text_of


async def shows(client, path, text):
    """Statistics arrive with a node's heartbeat."""

    async def shown():
        page = (await client.get(path)).raise_for_status()
        return page if text in text_of(page) else None

    return await until(shown)


async def test_the_overview_names_what_is_wrong(node, db, client):
    @node.handler("charge")
    async def charge(job):
        raise PermanentError("the provider is down")

    @node.handler("mail", queue="mail", concurrency=1)
    async def mail(job):
        await asyncio.Event().wait()  # holds up the others for ever

    await node.schedule_many(charge, range(20))
    await reaches(await node.schedule(mail), "running")
    await node.schedule(mail)
    await db.execute(
        "UPDATE bikesched_jobs SET run_at = now() - $1::interval, created_at = now() - $1 WHERE name = 'mail'",
        timedelta(minutes=40),
    )
    overview = await shows(client, "", "charge is failing")
    await shows(client, "", "The queue mail is 40 min behind")
    assert "Nothing needs attention" not in overview.text
    assert "the provider is down" in (await client.follow(overview, "Show")).text
    ranked = (await client.get("names?rank=failures")).text
    assert ranked.index('data-key="charge"') < ranked.index('data-key="mail"')
    ranked = (await client.get("names?rank=backlog_age")).text
    assert ranked.index('data-key="mail"') < ranked.index('data-key="charge"')


async def test_the_overview_says_when_no_node_is_alive(producer):
    client = Client(transport=httpx.ASGITransport(admin_app(producer, auth=anybody)), base_url="http://ui.test")
    await producer.schedule("mail", delay=3600)
    assert "No node is alive." in (await client.get("/")).text


async def test_a_held_job_says_why_and_can_be_released(node, client):
    steps = ["reserve"]

    @node.handler("order")
    async def order(job):
        for name in steps:
            await job.step(name, lambda: None)
        await job.wait_for_event("await-payment", "paid", 1)

    handle = await node.schedule(order)
    await reaches(handle, "waiting")
    steps.append("check-fraud")
    await node.publish("paid", 1)
    name_page = await client.follow(await shows(client, "", "1 job of order cannot go on"), "Show")
    job_page = await client.get(f"jobs/{handle.id}")
    assert "check-fraud" in name_page.text and "check-fraud" in job_page.text
    assert "Released 1 job." in (await client.agree(await client.follow(job_page, "Accept the changes"))).text
    await reaches(handle, "succeeded")


async def test_who_paused_a_queue_and_until_when(node, client):
    await client.confirm("queues/pause", queue="mail", until="2099-01-31T09:30", reason="the relay is full")
    assert (await node.admin.attention()).paused_queues == {"mail": datetime(2099, 1, 31, 9, 30, tzinfo=UTC)}
    audit = text_of(await client.follow(await client.get(""), "ada"))
    assert "Pause queue mail ada “the relay is full”" in audit


async def test_what_an_event_woke_and_which_jobs_a_tenant_has(node, client):
    @node.handler("order")
    async def order(job):
        await job.wait_for_event("await-payment", "paid", job.payload)

    woken, other = [await node.schedule(order, key, group=f"shop-{key}") for key in (1, 2)]
    await reaches(woken, "waiting")
    await node.publish("paid", 1)
    await reaches(woken, "succeeded")
    job_page = await client.get(f"jobs/{woken.id}")
    for page in (
        await client.follow(await client.get("events"), "What it woke"),
        await client.follow(job_page, "shop-1"),
    ):
        assert f"/ops/jobs/{woken.id}" in links(page) and f"/ops/jobs/{other.id}" not in links(page)


async def test_what_a_node_is_running(node, client):
    @node.handler("work")
    async def work(job):
        await asyncio.Event().wait()

    running, later = await node.schedule(work), await node.schedule(work, delay=3600)
    await reaches(running, "running")
    [address] = [link for link in links(await client.get("nodes")) if "node=" in link]
    found = links(await client.get(f"http://ui.test{address}"))
    assert f"/ops/jobs/{running.id}" in found and f"/ops/jobs/{later.id}" not in found


async def test_a_recurrence_shows_its_own_state_and_runs(node, client):
    @node.handler("report")
    async def report(job):
        raise PermanentError("no data")

    for name in ("north", "south"):
        await node.recurring(name).set(report, Cron("0 3 1 1 *"))
    await client.submit("recurring/run_now", id="north")
    page = await shows(client, "recurring", "failed")
    assert "no data" in (await client.follow(page, "north")).text
    assert "no data" not in (await client.follow(page, "south")).text
    page = await client.submit("recurring/pause", id="north")
    assert "paused by ada" in text_of(page)
    assert 'id="times-north"' not in page.text and 'id="times-south"' in page.text


async def test_what_a_dead_node_was_running(node, db, client):
    @node.handler("work")
    async def work(job): ...

    lost, other = await node.schedule_many(work, [None, None], delay=3600)
    dead = await db.fetchval("""
        INSERT INTO bikesched_nodes (id, name, pid, slots, running, handlers, started_at, seen_at, expires_at)
        VALUES (gen_random_uuid(), 'lost', 1, 1, 1, '{work}', now(), now(), now() + interval '1 hour') RETURNING id""")
    await db.execute(
        """UPDATE bikesched_jobs SET state = 'running', node_id = $1, run = 1, run_at = now(), wake_at = NULL
           WHERE id = $2""",
        dead,
        lost.id,
    )
    await db.execute("UPDATE bikesched_nodes SET expires_at = now() WHERE id = $1", dead)
    await reaches(lost, "succeeded")
    found = links(await client.follow(await client.get("nodes"), "What it was running"))
    assert f"/ops/jobs/{lost.id}" in found and f"/ops/jobs/{other.id}" not in found


@pytest.mark.parametrize(("span", "rate"), [("6h", 120), ("24h", 30)])
async def test_the_long_charts_reach_up_to_now(db, client, span, rate):
    await db.execute("INSERT INTO bikesched_activity VALUES (now(), gen_random_uuid(), 1440, 720, 360, 0, 360)")
    text = text_of(await client.get(f"?span={span}"))
    assert f"{rate} jobs a minute" in text and f"{rate} of jobs and steps" in text


class Order(BaseModel):
    id: UUID = Field(default_factory=uuid4)


async def test_the_timeline_names_a_patch_and_leaves_out_stored_defaults(node, producer, connect):
    @node.handler("order")
    async def order(job: Job[Order]) -> None:
        if await job.patched("receipts"):
            await job.step("send", lambda: None)

    client = connect(show_payloads=True)
    handle = await producer.schedule("order", {})
    await reaches(handle, "succeeded")
    assert {step.kind for step in (await handle.info()).steps} == {"defaults", "patch", "step"}
    text = text_of(await client.get(f"jobs/{handle.id}"))
    assert "receipts took the new code" in text and "patch:" not in text and "defaults" not in text
